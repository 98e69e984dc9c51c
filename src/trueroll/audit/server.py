"""`trueroll audit`: find out what a server is, run the checks, and attach each defect's remedy."""

import textwrap
from contextlib import aclosing
from dataclasses import asdict, dataclass, replace
from typing import Any

import typer

from trueroll.audit.checks import CHECKS, Finding, Routes, Status
from trueroll.audit.routes import Route, ServerFaultError, ServerRefusedError, Session
from trueroll.core import BackendError
from trueroll.core.errors import printable
from trueroll.core.params import refusal
from trueroll.gateway.clients.dialects import CHAT, GENERATE, Dialect, model_cards, sglang_info, stated_kind
from trueroll.gateway.clients.probe import KINDS

# Each kind's routes for token ids, best first: those that the gateway would use.
_TOKEN_ROUTES = {"trueroll": [GENERATE]} | {
    kind: [client.dialect for client in clients if not client.chat_only] for kind, clients in KINDS.items()
}
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red", "skip": None}
_GATEWAY = "put `trueroll serve MODEL --upstream URL` in front"
_OTHER_LOGPROBS = ("logits", "raw_logprobs", "unfiltered_logprobs")  # Defects that share their remedy.
_FIXES = {
    "no_token_ids": "Use a server that returns token ids: encoding the text again does not recover them.",
    "misaligned_logprobs": "No flag is known. Do not pad or trim: pair nothing until the counts agree.",
    "eos_dropped": "Use a route that returns every sampled id. Without EOS the model cannot learn to stop.",
    "no_logprobs": "Use a server or worker that returns logprobs, or recompute them in the trainer.",
    "other_logprobs": "Sample at temperature 1 with no filter, or recompute the logprobs in the trainer.",
    "hidden_defaults": "Send every sampling setting with every request.",
    "no_masks": "Sample with no top-k, top-p or min-p: this protocol has no masks.",
    "wrong_masks": "No flag is known. Sample with no top-k, top-p or min-p, and ignore the masks.",
    "batch_dependent": "No flag is known: use importance weights.",
    "cache_dependent": "Turn the workers' prefix cache off, or use importance weights.",
    "clones": "Send n: 1, with a seed of its own for each sample, and check that nothing forces greedy.",
    "unseeded_clones": "Send a seed of its own with each request.",
    "adjacent_seeds": "Sample i gets seed + i. Keep seeds at least n apart, or hash them.",
    "seed_ignored": "No flag is known: keep the rollouts, since a run cannot be repeated.",
    "server_error": "Read the server's log: the request was a valid one.",
    "null_loses_logprobs": "Send top_logprobs: 0, never null, or upgrade the server.",
    "not_contiguous": f"Send token ids in place of messages, or {_GATEWAY}.",
}
_VLLM_FIXES = _FIXES | {
    "no_token_ids": "Upgrade to a vLLM that knows return_token_ids, and let no proxy strip it.",
    "other_logprobs": "Start it with --logprobs-mode processed_logprobs.",
    "hidden_defaults": "Start it with --generation-config vllm and no --override-generation-config.",
    "no_masks": "Start it with --enable-scale-out --return-sampling-mask --logprobs-mode processed_logprobs.",
    "batch_dependent": "Set VLLM_BATCH_INVARIANT=1 (GPUs only), or use importance weights.",
    "cache_dependent": "Start it with --no-enable-prefix-caching, or use importance weights.",
}
_SGLANG_FIXES = _FIXES | {
    "no_token_ids": f"Use /generate with input_ids, or {_GATEWAY}.",
    "other_logprobs": "Send return_sampling_mask: true and a top_k; train on output_token_sampling_logprobs.",
    "hidden_defaults": "Start it with --sampling-defaults openai and no --preferred-sampling-params.",
    "no_masks": "Upgrade to an SGLang that knows return_sampling_mask.",
    "batch_dependent": "Start it with --enable-deterministic-inference, or use importance weights.",
    "cache_dependent": "Start it with --enable-deterministic-inference or --disable-radix-cache.",
    "unseeded_clones": "Seed each sample: --enable-deterministic-inference fixes the default sampling_seed.",
    "seed_ignored": "Start it with --enable-deterministic-inference, or use importance weights.",
}
_DYNAMO_FIXES = _FIXES | {
    "no_token_ids": "Upgrade to a Dynamo whose nvext.extra_fields can name both kinds of token ids.",
    "other_logprobs": "Start its vLLM workers with --enable-rl.",
}
_FIXES_BY_KIND = {
    "trueroll": _VLLM_FIXES | {"no_masks": "Start it with --return-sampling-mask."},
    "vllm": _VLLM_FIXES,
    "sglang": _SGLANG_FIXES,
    "dynamo": _DYNAMO_FIXES,
}


@dataclass(frozen=True)
class AuditReport:
    url: str
    kind: str
    version: str | None
    model: str | None
    requests: int
    findings: list[Finding]

    def count(self, status: Status) -> int:
        return sum(finding.status == status for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"failures": self.count("fail"), "warnings": self.count("warn")}

    def __str__(self) -> str:
        server = " ".join(str(part) for part in (self.kind, self.version) if part)
        rows = []
        for finding in self.findings:
            parts = [finding.evidence, *([f"Fix: {finding.fix}"] if finding.fix else [])]
            lines = (line for part in parts for line in textwrap.wrap(part, 82, break_on_hyphens=False))
            status = typer.style(finding.status.upper(), fg=_COLOURS[finding.status], bold=True)
            rows.append(f"{status}  {finding.check:<13}" + f"\n{'':19}".join(lines))
        totals = (
            f"{self.count('pass')} passed, {self.count('warn')} warned, {self.count('fail')} failed, "
            f"{self.count('skip')} skipped; {self.requests} requests."
        )
        return "\n\n".join([printable(f"{self.url}: {server}, {self.model}"), "\n".join(rows), totals])


def _fix(defect: str, kind: str) -> str:
    return _FIXES_BY_KIND.get(kind, _FIXES)["other_logprobs" if defect in _OTHER_LOGPROBS else defect]


async def _identify(session: Session, model: str | None) -> tuple[str, str | None, str | None]:
    """The server's kind, its version and the model to ask for."""
    cards = await model_cards(session)
    names = [str(card["id"]) for card in cards]
    if model and names and model not in names:
        raise refusal("--model", model, f"a model that the server lists: {names[:5]}")
    model = model or next(iter(names), None)
    versions = await session.find("/version")
    if ours := versions.get("trueroll"):
        return "trueroll", str(ours), model
    kind = stated_kind(cards[0]) if cards else None
    if kind == "dynamo":
        return kind, None, model
    if kind == "vllm":
        return kind, versions.get("version"), model
    if kind == "sglang" or "model_path" in await sglang_info(session, "model_info"):
        return "sglang", (await sglang_info(session, "server_info")).get("version"), model
    return "chat", None, model


async def _connect(session: Session, kind: str, model: str | None) -> Routes:
    refusals = []

    async def first(*dialects: Dialect) -> Route | None:
        for route in (Route(session, dialect, kind, model) for dialect in dialects):
            try:
                await route.connect()
                return route
            except ServerRefusedError as error:
                refusals.append(str(error))
        return None

    chat = await first(CHAT)
    if main := await first(*_TOKEN_ROUTES[kind]) or chat:
        return Routes(chat, main)
    raise BackendError(
        f"{session.url} generates on no route ({'; '.join(refusals)}). Check the URL, --model and --kind."
    )


async def audit_server(
    url: str,
    *,
    model: str | None = None,
    kind: str | None = None,
    api_key: str | None = None,
    timeout: float = 120,
) -> AuditReport:
    """Run every check against the server at `url`. `timeout` is in seconds, for each request."""
    if kind is not None and kind not in _TOKEN_ROUTES:
        raise refusal("--kind", kind, " or ".join(_TOKEN_ROUTES))
    async with aclosing(Session(url, api_key, timeout=timeout)) as session:
        detected, version, model = await _identify(session, model)
        kind = kind or detected
        routes = await _connect(session, kind, model)
        findings = []
        for name, check in CHECKS.items():
            try:
                finding = await check(routes)
            except ServerFaultError as error:
                finding = Finding("fail", f"{error}.", "server_error")
            except ServerRefusedError as error:
                finding = Finding("skip", f"{error}.")
            findings.append(replace(finding, check=name, fix=finding.defect and _fix(finding.defect, kind)))
        return AuditReport(session.url, kind, version, model, session.requests, findings)
