"""`trueroll audit URL`."""

import json
from typing import Annotated

import typer
from typer import Argument, Option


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
    typer.echo(json.dumps(report.to_json(), indent=2) if as_json else report)
    if report.count("fail") or (strict and report.count("pass") < len(report.findings)):
        raise typer.Exit(1)
