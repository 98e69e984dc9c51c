"""`trueroll audit URL`."""

import json
import textwrap
from typing import Annotated

import typer
from typer import Argument, Option

_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red", "skip": None}


def audit(
    url: Annotated[str, Argument(help="A vLLM, SGLang, Dynamo, trueroll or OpenAI-style server.")],
    model: Annotated[str | None, Option(help="The served name. Default: the first that it lists.")] = None,
    kind: Annotated[str | None, Option(help="vllm, sglang, dynamo, trueroll or chat; else detected.")] = None,
    api_key: Annotated[str | None, Option(envvar="TRUEROLL_UPSTREAM_API_KEY", help="Its API key.")] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds to wait for each reply.")] = 120,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on a warning or a skipped check too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Find out whether a server's rollouts can be trained on. Exits 1 on a failure."""
    import asyncio

    from trueroll.audit.server import audit_server

    report = asyncio.run(audit_server(url, model=model, kind=kind, api_key=api_key, timeout=timeout))
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        server = " ".join(str(part) for part in (report.kind, report.version) if part)
        print(repr(f"{report.url}: {server}, {report.model}")[1:-1], end="\n\n")  # Escapes control codes.
        for finding in report.findings:
            lines = textwrap.wrap(finding.evidence, 82)
            lines += textwrap.wrap(f"Fix: {finding.fix}", 82) if finding.fix else []
            status = typer.style(finding.status.upper(), fg=_COLOURS[finding.status], bold=True)
            typer.echo(f"{status}  {finding.check:<13}" + f"\n{'':19}".join(lines))
        counts = {status: report.count(status) for status in ("pass", "warn", "fail", "skip")}  # type: ignore[arg-type]
        print("\n{pass} passed, {warn} warned, {fail} failed, {skip} skipped".format(**counts), end="")
        print(f"; {report.requests} requests.")
    if report.count("fail") or (strict and report.count("pass") < len(report.findings)):
        raise typer.Exit(1)
