"""`trueroll audit URL`."""

import json
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from trueroll.core.errors import printable

if TYPE_CHECKING:
    from trueroll.audit.server import AuditReport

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
        show(report)
    if report.count("fail") or (strict and report.count("pass") < len(report.findings)):
        raise typer.Exit(1)


def show(report: "AuditReport") -> None:
    server = " ".join(str(part) for part in (report.kind, report.version) if part)
    print(printable(f"{report.url}: {server}, {report.model}"), end="\n\n")
    for finding in report.findings:
        parts = [finding.evidence, *([f"Fix: {finding.fix}"] if finding.fix else [])]
        lines = (line for part in parts for line in textwrap.wrap(part, 82, break_on_hyphens=False))
        status = typer.style(finding.status.upper(), fg=_COLOURS[finding.status], bold=True)
        typer.echo(f"{status}  {finding.check:<13}" + f"\n{'':19}".join(lines))
    print(
        f"\n{report.count('pass')} passed, {report.count('warn')} warned, {report.count('fail')} failed, "
        f"{report.count('skip')} skipped; {report.requests} requests."
    )
