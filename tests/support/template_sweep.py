"""Conversations over every chat template that trl ships, judged against transformers' own render.

`python -m tests.support.template_sweep` prints the counts in docs/design/reliability.md.
"""

import copy
import itertools
import json
import logging
import tempfile
from collections import defaultdict
from os.path import commonprefix

from tests.support.chat_models import (
    DIM,
    INFO,
    ORIGINALS,
    assistant,
    call,
    result,
    sample_of,
    tokenizer_for,
    user,
)
from trueroll.core import SamplingParams
from trueroll.episodes import Episodes

KINDS = ("user", "tool", "cut", "reasoning")


class Refused(Exception):
    """The template itself cannot show this conversation."""


def reference(tokenizer, messages, tools, generate=True):
    """transformers' render, with content and arguments in the first form that the template shows."""
    from transformers.utils.chat_template_utils import render_jinja_template

    wanted = [message["content"] for message in messages if message["role"] == "user"]
    for as_parts, as_text in itertools.product((False, True), repeat=2):
        shown = copy.deepcopy(messages)
        for message in shown:
            message["content"] = (
                [{"type": "text", "text": message["content"]}] if as_parts else message["content"]
            )
            for each in () if as_text else message.get("tool_calls", ()):
                each["function"]["arguments"] = json.loads(each["function"]["arguments"])
        try:
            (text,), _ = render_jinja_template(
                [shown],
                tools,
                chat_template=tokenizer.template(tools).source,
                add_generation_prompt=generate,
                **tokenizer.named_tokens,
            )
        except Exception:
            continue
        if all(content in text for content in wanted):
            return text
    raise Refused


def written_by_model(tokenizer, messages, tools, reply, following, word):
    """What a model trained on this template writes for `reply`, up to and including its end token."""
    prompt = reference(tokenizer, messages, tools)
    stops = [tokenizer.added_tokens[token] for token in tokenizer.stop_ids]
    for after in ([], following):  # GLM ends a turn with the next speaker's marker.
        whole = reference(tokenizer, [*messages, reply, *after], tools, generate=False)
        # Some templates show earlier turns in another way now, so align the two at the last message.
        anchor = messages[-1]["content"]
        if anchor not in prompt or word not in whole:
            raise Refused
        header, text = prompt.rpartition(anchor)[2], whole.rpartition(anchor)[2]
        shared = commonprefix([tokenizer.encode(header), tokenizer.encode(text)])  # noqa: RUF071 (ids)
        text = tokenizer.decode(tokenizer.encode(text)[len(shared) :])
        if ends := [(place, stop) for stop in stops if (place := text.find(stop, text.index(word))) >= 0]:
            return text[: min(ends)[0]] + min(ends)[1]
    return tokenizer.decode(tokenizer.encode(text)[: text.index(word) + len(word)]) + "</s>"


def converse(tokenizer, kinds, *, system=False, policy="keep"):
    """Checks each turn, and yields its outcome: `exact`, `contiguous` or the reason for a fork."""
    tools = [DIM] if "tool" in kinds else None
    episodes = Episodes(tokenizer, reasoning=policy)
    messages = [{"role": "system", "content": "Sys0."}] * system + [user("Ask0.")]
    reference(tokenizer, messages, tools)
    prompt = episodes.begin(messages, tools, episode="e")
    assert tokenizer.decode(prompt.token_ids) == reference(tokenizer, messages, tools)
    words = ["Sys0", "Ask0"]
    for number, kind in enumerate(kinds, 1):
        word, reply, new = f"Say{number}x", assistant(f"Say{number}x"), user(f"Ask{number}x")
        if kind == "tool":
            reply = assistant("", tool_calls=[call(f'{{"room": "{word}"}}', call_id=f"call{number:05d}")])
            new = result(reply, f"Ask{number}x") | {"name": "dim"}
        elif kind == "reasoning":
            reply["reasoning_content"] = f"Think{number}x"
        text = written_by_model(tokenizer, messages, tools, reply, [new], word)
        if kind == "reasoning" and f"Think{number}x" not in text:
            if "</think>" not in tokenizer.template(tools).source:
                raise Refused
            opened = tokenizer.decode(prompt.token_ids).rstrip().endswith("<think>")
            text = "<think>" * (not opened) + f"Think{number}x</think>" + text[text.index(word) :]
        text = text[: text.index(word) + len(word)] if kind == "cut" else text
        ids = tokenizer.encode(text, add_special_tokens=False)
        sample = sample_of(ids, "length" if kind == "cut" else "stop", prompt.token_ids)
        episodes.commit(prompt, sample, SamplingParams(), INFO, reply)

        previous = (*prompt.token_ids, *ids)
        messages = [*messages, reply, new]
        words += [word, new["content"]]
        full = reference(tokenizer, messages, tools)
        prompt = episodes.begin(messages, tools, episode="e")
        yield judge(tokenizer, prompt, previous, full, words)


def judge(tokenizer, prompt, previous, full, words):
    text = tokenizer.decode(prompt.token_ids)
    if prompt.fork:
        assert text == full, "a fork follows the template"
        return prompt.fork
    assert prompt.token_ids[: len(previous)] == previous, "a break has no reason"
    if full.startswith(tokenizer.decode(previous)):
        assert list(prompt.token_ids) == tokenizer.encode(full), (
            "canonical history differs from a full render"
        )
        return "exact"
    # The template would now show the earlier turns otherwise. Still, nothing may be lost or doubled,
    counts = {word: full.count(word) for word in words}
    # Mistral's templates drop the system prompt after a tool's result. The kept ids still hold it.
    counts["Sys0"] = counts["Sys0"] or tokenizer.decode(previous).count("Sys0")
    assert {word: text.count(word) for word in words} == counts
    # and the added text is the template's own: its end of the last reply, less what was sampled.
    added, after = tokenizer.decode(prompt.token_ids[len(previous) :]), full.rpartition(words[-2])[2]
    assert after.endswith(added.removeprefix("</think>")) and (words[-1] in added) == (words[-1] in full)
    ours = text.rpartition(words[-2])[2].removeprefix("</think>")
    assert ours == after or "other_terminator" in prompt.warnings, "the turn's end differs silently"
    return "contiguous"


def counts():
    table = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        for name in ORIGINALS:
            tokenizer = tokenizer_for(folder, name)
            for kind, policy in [*((kind, "keep") for kind in KINDS), ("reasoning", "fork")]:
                try:
                    (outcome,) = converse(tokenizer, [kind], policy=policy)
                except Refused:
                    outcome = "not in the template"
                table[kind, policy][outcome].append(name)
    return table


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Each template that ignores tools would say so.
    for (kind, policy), outcomes in counts().items():
        print(f"{kind} turn, reasoning policy {policy}")
        for outcome, names in outcomes.items():
            print(f"  {outcome}: {len(names)}", *(names if len(names) < 12 else ()))
