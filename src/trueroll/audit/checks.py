"""What the audit asks of a server. Each check sends a fixed, small number of short requests.

    end of turn  Repeats a finished reply without its last id. If that id is EOS, the text stays the same.
    logprobs     Compares the best tokens at two temperatures, and under a top-p that leaves one.
    defaults     Sends one seed with neutral settings and with none.
    cache        Sends a new prompt of 300 tokens cold and cached.
    seeds        Compares groups of four within a seed, across runs and with the next seed.
    two turns    Returns a hot sample as history, as NeMo Gym does.

Most use the server's route for token ids, or chat where it has none.
"""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from trueroll.audit.routes import NEUTRAL, RawSample, Route
from trueroll.audit.structure import around
from trueroll.core import LogprobsMode
from trueroll.core.items import Json
from trueroll.gateway.clients.probe import logprobs_mode
from trueroll.rollouts.compare import shared_length

# fail: rollouts come out wrong. warn: they are right only if the trainer allows for it. skip: no verdict.
Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Finding:
    status: Status
    evidence: str
    defect: str | None = None
    check: str = ""  # `audit_server` adds these two.
    fix: str | None = None


@dataclass(frozen=True)
class Routes:
    chat: Route | None
    main: Route  # The route that takes token ids, or chat if there is none.

    @property
    def both(self) -> list[Route]:
        return [self.main, self.chat] if self.chat and self.chat is not self.main else [self.main]


_NO_CHAT = Finding("skip", "The server does not answer on /v1/chat/completions.")
_NO_LOGPROBS = Finding("skip", "The server returns no logprobs to compare.")


async def check_ids(routes: Routes) -> Finding:
    for route in routes.both:
        reply = await route.sample(route.prompt(1), max_tokens=4)
        if reply.ids is None or (route is routes.chat and reply.prompt_ids is None):
            which = "output" if reply.ids is None else "prompt"
            status: Status = "fail" if route is routes.main else "warn"
            return Finding(status, f"{route.path} returned no {which} token ids when asked.", "no_token_ids")
        if reply.logprobs is not None and len(reply.logprobs) != len(reply.ids):
            counts = f"{len(reply.ids)} ids and {len(reply.logprobs)} logprobs"
            return Finding("fail", f"{route.path} returned {counts}.", "misaligned_logprobs")
    return Finding("pass", f"Returned by {' and '.join(route.path for route in routes.both)}.")


async def check_eos(routes: Routes) -> Finding:
    greedy = {"top_p": 1e-4, "ignore_eos": False}  # vLLM refuses temperature 0 when it returns masks.
    if chat := routes.chat:
        question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
        whole = await chat.sample(question, max_tokens=48, **greedy)
        if whole.stopped and whole.ids and len(whole.ids) > 1:
            ended = f"A reply that stopped by itself has {len(whole.ids)} ids, the last {whole.ids[-1]}"
            if whole.counted and whole.counted > len(whole.ids):
                return Finding("fail", f"{ended}, but its usage counts {whole.counted}.", "eos_dropped")
            # EOS has no text, so cutting the last id off changes the text only if that id is not EOS.
            cut = await chat.sample(question, max_tokens=len(whole.ids) - 1, **greedy)
            if cut.ids == whole.ids[:-1] and whole.text:
                if cut.text == whole.text:
                    return Finding("pass", f"{ended}, which adds no text.")
                return Finding("fail", f"{ended}, which is ordinary text.", "eos_dropped")
    route = routes.main
    first = await route.sample(route.prompt(2), max_tokens=1, top_p=1e-4)
    if first.ids and "stop_token_ids" not in route.unsupported:
        reply = await route.sample(route.prompt(2), max_tokens=2, stop_token_ids=first.ids, **greedy)
        if reply.stopped:
            evidence = f"No chat reply ended with ids; one stopped on id {first.ids[0]} has ids {reply.ids}."
            return Finding("pass", evidence) if reply.ids else Finding("fail", evidence, "eos_dropped")
    return Finding("skip", "No reply that has token ids stopped before its length limit.")


async def _logprobs_without_alternatives(route: Route) -> Finding:
    hot, cold = [
        (await route.sample(route.prompt(3), max_tokens=1, top_p=1e-4, temperature=temperature)).logprobs
        for temperature in (2.0, 0.25)
    ]
    if not (hot and cold):
        return _NO_LOGPROBS
    evidence = (
        f"Where top-p leaves one token, it scores {hot[0]:.3f} at temperature 2, {cold[0]:.3f} at 0.25."
    )
    return _distribution(logprobs_mode(hot, cold, 10**6), evidence)


def _distribution(mode: LogprobsMode, evidence: str) -> Finding:
    if mode == "processed_logprobs":
        return Finding("pass", f"Of the distribution drawn from. {evidence}")
    if mode == "unfiltered_logprobs":
        return Finding("warn", f"After temperature, before top-k and top-p. {evidence}", mode)
    if mode == "raw_logprobs":
        return Finding("warn", f"Raw: before temperature, top-k and top-p. {evidence}", mode)
    return Finding("fail", f"Logits, not logprobs. {evidence}", "logits")


async def check_logprobs(routes: Routes) -> Finding:
    route = routes.main
    plain, cool, narrow = [
        await route.sample(route.prompt(3), max_tokens=1, **settings)
        for settings in ({}, {"temperature": 0.5}, {"top_p": 1e-4, "top_k": 5})
    ]
    if not (plain.logprobs and narrow.logprobs):
        return Finding("fail", f"{route.path} returned no logprobs when asked.", "no_logprobs")
    if not (plain.top and cool.top and len(plain.top[0]) > 1 and len(cool.top[0]) > 1):
        return await _logprobs_without_alternatives(route)
    base, cooled = plain.top[0], cool.top[0]
    # No distribution over a real vocabulary has a best token below 1e-6.
    if sum(math.exp(min(value, 1)) for value in base) > 1.02 or base[0] < math.log(1e-6):
        shown = ", ".join(f"{value:.3f}" for value in base)
        return _distribution("raw_logits", f"The best tokens score {shown}.")
    last = min(len(base), len(cooled)) - 1
    lead, cooled_lead = base[0] - base[last], cooled[0] - cooled[last]
    if lead < 0.01:
        return Finding("skip", "The best tokens are tied, so temperature cannot show.")
    evidence = (
        f"The best token leads by {lead:.3f} at temperature 1 and by {cooled_lead:.3f} at 0.5; "
        f"where top-p leaves only that token, its logprob is {narrow.logprobs[0]:.3f}."
    )
    tempered = cooled_lead > 1.5 * lead
    if tempered and abs(narrow.logprobs[0]) < 0.01 and all(len(row) < 2 for row in narrow.top):
        return _distribution("processed_logprobs", evidence)
    if narrow.drawn_logprobs and abs(narrow.drawn_logprobs[0]) < 1e-6:
        return Finding(
            "pass", f"Of the distribution drawn from in output_token_sampling_logprobs only. {evidence}"
        )
    return _distribution("unfiltered_logprobs" if tempered else "raw_logprobs", evidence)


# A filter shows at a high temperature, where most draws come from the tail that it would cut.
_DEFAULT_TRIALS: tuple[tuple[dict[str, float], tuple[str, ...]], ...] = (
    ({}, ("temperature", "repetition_penalty", "frequency_penalty", "presence_penalty")),
    ({"temperature": 2.0}, ("top_k", "top_p", "min_p")),
)


async def _hidden_defaults(
    route: Route, settings: dict[str, float], names: tuple[str, ...]
) -> list[str] | None:
    """Which of `names` change a seeded reply when left out. None if seeded replies do not repeat."""

    async def output(*omit: str) -> object:
        return (await route.sample(route.prompt(4), seed=7, max_tokens=32, omit=omit, **settings)).output

    names = tuple(name for name in names if name not in route.unsupported and name not in route.required)
    await route.sample(route.prompt(4), max_tokens=1)  # So that every run below finds the same cache.
    explicit, implicit = await output(), await output(*names)
    if explicit == implicit:
        return []
    if await output() != explicit or await output(*names) != implicit:
        return None
    return [name for name in names if await output(name) != explicit] or list(names)


async def check_defaults(routes: Routes) -> Finding:
    unsteady = False
    for route in routes.both:
        found = [await _hidden_defaults(route, settings, names) for settings, names in _DEFAULT_TRIALS]
        unsteady |= None in found
        if hidden := [name for names in found for name in names or ()]:
            neutral = ", ".join(f"{name} {NEUTRAL[name]:g}" for name in hidden)
            evidence = f"On {route.path}, a seeded reply changes when a neutral value is left out: {neutral}."
            return Finding("fail", evidence, "hidden_defaults")
    if unsteady:
        return Finding(
            "skip", "Seeded replies do not repeat, so a changed setting cannot be told from chance."
        )
    return Finding("pass", "Seeded replies are the same with neutral settings and with none.")


async def check_masks(routes: Routes) -> Finding:
    route = routes.main
    reply = await route.sample(route.prompt(5), top_k=5, top_p=0.9)
    if reply.mask is None or reply.ids is None:
        return Finding(
            "warn", f"{route.path} returned no sampling mask under top-k 5, top-p 0.9.", "no_masks"
        )
    if len(reply.mask) != len(reply.ids):
        return Finding("fail", f"{len(reply.ids)} ids came with {len(reply.mask)} mask rows.", "wrong_masks")
    for position, (token, row) in enumerate(zip(reply.ids, reply.mask, strict=True)):
        if not row or token not in row:
            evidence = f"Token {position} is id {token}, which its mask {row!r:.60} does not hold."
            return Finding("fail", evidence, "wrong_masks")
    return Finding("pass", f"Each of {len(reply.ids)} tokens has a mask that holds it.")


def _difference(first: RawSample, second: RawSample) -> float:
    """The largest change of a logprob, over the positions at which both replies have the same context."""
    if first.ids is not None and second.ids is not None:
        shared = shared_length(first.ids, second.ids)
    else:
        shared = len(first.logprobs or ()) if first.text == second.text else 0
    rows = [*zip(first.top[: shared + 1], second.top, strict=False)]
    rows.append(((first.logprobs or [])[:shared], second.logprobs or []))
    return max((abs(a - b) for row in rows for a, b in zip(*row, strict=False)), default=0.0)


async def check_batch(routes: Routes) -> Finding:
    route = routes.main
    await route.sample(route.prompt(6), seed=1)  # This fills the cache.
    alone, again = [await route.sample(route.prompt(6), seed=1) for _ in range(2)]
    if not alone.logprobs:
        return _NO_LOGPROBS
    if change := _difference(alone, again):
        evidence = f"One request sent twice, alone: logprobs differ by up to {change:.2g}."
        return Finding("warn", evidence, "batch_dependent")
    prompts = [route.prompt(6) if index % 2 else route.prompt(index, 9 + 5 * index) for index in range(8)]
    batch = await asyncio.gather(*(route.sample(prompt, seed=1) for prompt in prompts))
    if change := max(_difference(alone, reply) for reply in batch[1::2]):
        evidence = f"One request, alone and among 7 others: logprobs differ by up to {change:.2g}."
        return Finding("warn", evidence, "batch_dependent")
    return Finding("pass", "One request has the same logprobs alone and among 7 others.")


async def check_cache(routes: Routes) -> Finding:
    route = routes.main
    prompt = route.prompt(secrets.randbits(64), 300)  # New to the server, and longer than a cache block.
    cold, cached, again = [await route.sample(prompt, seed=1) for _ in range(3)]
    if not cold.logprobs:
        return _NO_LOGPROBS
    if _difference(cached, again):
        return Finding("skip", "Logprobs differ even between two cached runs.")
    if change := _difference(cold, cached):
        evidence = f"A new prompt, cold and then cached: logprobs differ by up to {change:.2g}."
        return Finding("warn", evidence, "cache_dependent")
    return Finding("pass", "A new prompt has the same logprobs cold and cached.")


async def check_seeds(routes: Routes) -> Finding:
    route = routes.main

    async def outputs(**settings: Any) -> list[object]:
        replies = await route.samples(route.prompt(7), temperature=1.5, **settings)
        return [reply.output for reply in replies]

    group = await outputs(seed=100, n=4)
    if len(group) != 4:
        return Finding("skip", f"Asked for 4 samples, the server returned {len(group)}.")
    if len(set(group)) < 3:
        evidence = f"Of 4 samples with one seed at temperature 1.5, {len(set(group))} are distinct."
        return Finding("fail", evidence, "clones")
    if await outputs() == await outputs():
        return Finding("fail", "Two requests without a seed got the same sample.", "unseeded_clones")
    if shared := len(set(group) & set(await outputs(seed=101, n=4))):
        return Finding(
            "warn", f"Groups of 4 with seeds 100 and 101 share {shared} samples.", "adjacent_seeds"
        )
    if not set(group) & set(await outputs(seed=100, n=4)):
        return Finding("warn", "The same seed gave 4 other samples the second time.", "seed_ignored")
    return Finding(
        "pass", "A group's samples differ, repeat with their seed, and differ from the next seed's."
    )


async def check_null_top_logprobs(routes: Routes) -> Finding:
    if not (chat := routes.chat):
        return _NO_CHAT
    zero, null = [await chat.sample(chat.prompt(8), max_tokens=2, top_logprobs=value) for value in (0, None)]
    if not zero.logprobs:
        return Finding("fail", f"{chat.path} returned no logprobs with top_logprobs: 0.", "no_logprobs")
    if not null.logprobs:
        evidence = "Logprobs come back with top_logprobs: 0, and none with top_logprobs: null."
        return Finding("fail", evidence, "null_loses_logprobs")
    return Finding("pass", "Logprobs come back with top_logprobs: null, as with 0.")


async def check_contiguity(routes: Routes) -> Finding:
    if not (chat := routes.chat):
        return _NO_CHAT
    for seed in range(4):
        # A hot sample soon holds tokens that its text would not be encoded as.
        first = await chat.sample(chat.prompt(9), seed=seed, temperature=2.0, max_tokens=48)
        if first.ids is None or first.prompt_ids is None:
            return Finding("skip", f"{chat.path} returns no token ids to compare.")
        answer: Json = {"role": "assistant", "content": first.text or "", "reasoning": first.reasoning}
        if not chat.unsupported:  # As NeMo Gym sends an earlier turn.
            answer |= {
                "prompt_token_ids": first.prompt_ids,
                "generation_token_ids": first.ids,
                "generation_log_probs": first.logprobs,
            }
        answer = {name: value for name, value in answer.items() if value is not None}
        second = await chat.sample(
            [*chat.prompt(9), answer, {"role": "user", "content": "Go on."}], max_tokens=1
        )
        before, after = first.prompt_ids + first.ids, second.prompt_ids or []
        if (position := shared_length(before, after)) < len(before):
            evidence = (
                f"Turn 2's prompt leaves turn 1's ids at position {position} of {len(before)}: "
                f"{around(before, position)} became {around(after, position)}."
            )
            return Finding("fail", evidence, "not_contiguous")
    return Finding("pass", "In 4 conversations, turn 2's prompt began with turn 1's prompt and output.")


CHECKS: dict[str, Callable[[Routes], Awaitable[Finding]]] = {
    "token ids": check_ids,
    "end of turn": check_eos,
    "logprobs": check_logprobs,
    "defaults": check_defaults,
    "masks": check_masks,
    "batch": check_batch,
    "cache": check_cache,
    "seeds": check_seeds,
    "null field": check_null_top_logprobs,
    "two turns": check_contiguity,
}
