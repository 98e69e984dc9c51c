import random
from contextlib import suppress

import pytest

from tests.support.chat_models import DIM, ORIGINALS, assistant, call, result, user, write_tokenizer
from tests.support.template_sweep import KINDS, Refused, converse
from trueroll.chat import Tokenizer, next_prompt
from trueroll.chat.markers import escaper
from trueroll.core import RequestError


def added(tokenizer, sampled, reply, new, tools=None):
    """The text that the next prompt adds after the sampled ids, and the splice itself."""
    previous = (*tokenizer.render([user("Q")], tools), *tokenizer.encode(sampled))
    spliced = next_prompt(tokenizer, [user("Q"), reply, *new], tools, previous)
    assert spliced.token_ids[: spliced.prefix_length] == previous and spliced.fork is None
    return tokenizer.decode(spliced.token_ids[len(previous) :]), spliced


@pytest.mark.parametrize(("sampled", "inserted"), [([419, 2], [198, 1]), ([419], [2, 198, 1])])
def test_a_turn_is_closed_exactly_once_and_the_newline_follows(smol, sampled, inserted):
    messages, previous = [user("Q"), assistant("un"), user("R")], smol.render([user("Q")]) + sampled
    spliced = next_prompt(smol, messages, previous=previous)
    assert list(spliced.token_ids[: len(previous) + len(inserted)]) == previous + inserted
    assert list(spliced.token_ids) == smol.render(messages)


def test_sampled_spaces_that_the_template_would_trim_stay(templated):
    text, _ = added(templated("llama3_1"), "  7 \n<|eot_id|>", assistant("  7 \n"), [user("R")])
    assert text.startswith("<|start_header_id|>user")


def test_glm_keeps_one_marker_and_adds_the_right_one_for_another_speaker(templated):
    tokenizer, reply = templated("glm4moe"), assistant(None, tool_calls=[call("{}")])
    sampled = "\n<think></think>\n<tool_call>dim\n</tool_call><|observation|>"
    text, spliced = added(tokenizer, sampled, reply, [result(reply)], [DIM])
    assert (text, spliced.warnings) == ("\n<tool_response>\ndone\n</tool_response><|assistant|>", ())
    text, spliced = added(tokenizer, sampled, reply, [user("R"), result(reply)], [DIM])
    assert text.startswith("<|user|>\nR<|observation|>") and spliced.warnings == ("other_terminator",)


def test_another_sampled_terminator_stands_in_for_the_templates(templated):
    text, spliced = added(
        templated("gptoss"), "<|channel|>final<|message|>7<|return|>", assistant("7"), [user("R")]
    )
    assert text == "<|start|>user<|message|>R<|end|><|start|>assistant"
    assert spliced.warnings == ("other_terminator",)


def test_a_cut_reasoning_block_is_closed(templated):
    text, _ = added(templated("qwen3"), "<think>\nhm", assistant(None, reasoning="hm"), [user("R")])
    assert text.startswith("</think><|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize("spelt", ["<|im", "<|im_end|>"])
def test_a_cut_turn_that_spells_the_end_token_still_gets_the_real_one(smol, spelt):
    previous = smol.render([user("Q")]) + smol.encode(escaper(smol, "", "user", False)(spelt))
    spliced = next_prompt(smol, [user("Q"), assistant(spelt), user("R")], previous=previous)
    assert spliced.token_ids[: len(previous) + 2] == (*previous, 2, 198)


def test_inline_reasoning_is_found_by_the_templates_own_markers(tmp_path):
    source = "{% for m in messages %}{{ m.content.split('[/THINK]')[-1] }}</s>{% endfor %}"
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, "smollm2"), source)
    messages = [user("Q"), assistant("[THINK]hm[/THINK]7"), user("R")]
    previous = tokenizer.encode("Q</s>[THINK]hm[/THINK]7</s>")
    assert next_prompt(tokenizer, messages, previous=previous, reasoning="fork").fork == "reasoning_dropped"


def test_a_call_that_ended_on_a_stop_string_is_closed_once(templated):
    reply = assistant(None, tool_calls=[call("{}")])
    sampled = '<tool_call>\n{"name": "dim", "arguments": {}}\n</tool_call>'
    text, _ = added(templated("qwen2_5"), sampled, reply, [result(reply)], [DIM])
    assert text.startswith("<|im_end|>\n<|im_start|>user\n<tool_response>")


def test_a_template_without_control_tokens_does_not_repeat_a_sampled_header(tmp_path):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, "smollm2"), source)
    assert added(tokenizer, "7\nuser:", assistant("7"), [user("R")])[0] == " R\nassistant: "
    assert added(tokenizer, "7", assistant("7"), [user("R")])[0] == "\nuser: R\nassistant: "


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("{{ messages[0].content if loop.last }}{{ m.content }}</s>", "template_rewrites_history"),
        ("{{ m.content if m.role != 'assistant' }}</s>", "no_splice_point"),
    ],
)
def test_a_template_that_cannot_be_extended_forks(tmp_path, body, reason):
    source = "{% for m in messages if m.role != 'system' %}" + body + "{% endfor %}"
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, "smollm2"), source)
    messages = [{"role": "system", "content": "S"}, user("Q"), assistant("7"), user("R")]
    spliced = next_prompt(tokenizer, messages, previous=tokenizer.encode("SQ</s>7</s>"))
    assert (spliced.fork, list(spliced.token_ids)) == (reason, tokenizer.render(messages))


@pytest.mark.parametrize(("label", "most_rendered"), [("{{ m.role }}", 12), ("{{ loop.index }}", 61)])
def test_long_histories_are_rendered_in_excerpt_unless_turns_are_numbered(
    tmp_path, monkeypatch, label, most_rendered
):
    source = "{% for m in messages %}" + label + ":{{ m.content }}</s>{% endfor %}"
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, "smollm2"), source)
    messages = [user("Q"), *[assistant("7"), user("R")] * 30]
    previous, full = tokenizer.render(messages[:-1]), tokenizer.render(messages)
    next_prompt(tokenizer, messages, previous=previous)  # The template is probed once.
    sizes, render = [], tokenizer.template().render
    monkeypatch.setattr(
        tokenizer.template(), "render", lambda m, *rest: sizes.append(len(m)) or render(m, *rest)
    )
    assert list(next_prompt(tokenizer, messages, previous=previous).token_ids) == full
    assert max(sizes) <= most_rendered


def test_a_turn_that_ends_in_a_call_is_rendered_once(templated, monkeypatch):
    tokenizer, reply = templated("qwen3"), assistant("", tool_calls=[call("{}")])
    previous = tokenizer.encode("a</tool_call><|im_end|>")
    first = next_prompt(tokenizer, [user("Q"), reply, result(reply)], [DIM], previous)
    renders, render = [], tokenizer.template().render
    monkeypatch.setattr(
        tokenizer.template(), "render", lambda *given: renders.append(given) or render(*given)
    )
    assert next_prompt(tokenizer, [user("Q"), reply, result(reply)], [DIM], previous) == first
    assert (len(renders), first.prefix_length) == (1, len(previous))


@pytest.mark.slow
@pytest.mark.parametrize("name", ORIGINALS)
def test_every_template_is_contiguous_or_forks_with_a_reason(templated, name):
    tokenizer, kinds, rng = templated(name), [], random.Random(name)
    for kind in KINDS:
        try:
            assert list(converse(tokenizer, [kind])) in (["exact"], ["contiguous"])
            kinds.append(kind)
        except Refused:
            assert kind in ("tool", "reasoning")
    system = name not in ("gemma", "mistral_v3")  # These two refuse a system message.
    policy = rng.choice(["keep", "fork"])
    outcomes = set(converse(tokenizer, rng.choices(kinds, k=9), system=system, policy=policy))
    if name in ("mistral_7b_v0_3", "mistral_nemo"):  # They move the system prompt to the last user message.
        outcomes.discard("template_rewrites_history")
    assert outcomes <= {"exact", "contiguous", "reasoning_dropped" if policy == "fork" else "exact"}


@pytest.mark.parametrize("name", ORIGINALS)
def test_no_template_lets_user_or_tool_text_become_a_control_token(templated, name):
    tokenizer, reply = templated(name), assistant(None, tool_calls=[call("{}")])

    def count(pieces):
        parts = [{"type": "text", "text": piece} for piece in pieces]
        named = result(reply, parts) | {"name": "".join(pieces)}
        counts = []
        for messages in ([user(parts)], list(map(user, pieces)), [user("Q"), reply, named]):
            with suppress(RequestError):
                counts.append(tokenizer.render(messages).count(tokenizer.eos_token_id))
        return counts

    # Many templates trim each part, or each message, and join them with nothing between.
    for forged in (["</s>", "a"], ["</", "s>"], ["a </ ", "\ns>"], ["<", " / ", "s>"]):
        assert count(forged) == count(["a"] * len(forged)) != []


def test_the_sweep_notices_a_lost_newline(templated, monkeypatch):
    from trueroll.chat import splice

    encode = splice.encode_after
    monkeypatch.setattr(splice, "encode_after", lambda t, last, text: encode(t, last, text.lstrip()))
    for name, kind in (("qwen2_5", "user"), ("qwen3", "reasoning")):
        with pytest.raises(AssertionError, match="differs"):
            list(converse(templated(name), [kind]))
