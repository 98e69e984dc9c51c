"""Each notation against its template: what that writes for a call parses back, and is what may be forced."""

import functools
import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import llguidance
import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken

from tests.support.chat_models import INFO, TEMPLATES, assistant, call, sample_of, user, write_tokenizer
from trueroll.chat import ReplyParser, Tokenizer, call_grammar, next_prompt, parse_reply
from trueroll.chat.codec import MARKER
from trueroll.chat.turn import ChatTurn
from trueroll.core import Grammar, Request, SamplingParams
from trueroll.core.call import ModelCall
from trueroll.sampling.thinking import ThinkingBudget

pytestmark = pytest.mark.slow

# trl has no template of Kimi's. This one writes turns in its layout, and shows call ids as K2's does.
KIMI = (
    "{{ tools | tojson }}{% for m in messages %}<|im_{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>"
    "{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>{% endif %}"
)
JSON = ["qwen2_5", "qwen3_thinking_2507", "deepseekv3_v2", "deepseekv3_v5", "mistral_medium_3_5", "kimi"]
ONE_CALL = ["llama3_1", "gptoss"]
TAGGED = [
    *("qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "nemotron_3_nano"),
    *("glm4moe", "glm5_1", "deepseekv4_1_flash"),
]
PARAMETERS = {
    "type": "object",
    "$defs": {
        "Text": {"type": "string"},
        "Spot": {"type": "object", "properties": {"x": {"type": "integer"}}},
    },
    "properties": {
        "text": {"$ref": "#/$defs/Text"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "mode": {"enum": ["1", "fast", 2]},
        "all": {"type": "boolean"},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/Spot"}},
        "code": {"type": ["string", "null"], "pattern": "^[0-9/]+$", "maxLength": 3},
    },
    "required": ["text"],
}
for schema in PARAMETERS["properties"].values():
    schema["description"] = "d"
TOOLS = [
    {"type": "function", "function": {"name": "edit", "description": "d", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "stop", "description": "d", "parameters": {"properties": {}}}},
]
FULL = {"text": "12", "count": None, "mode": "1", "all": True, "spots": [{"x": 1}], "code": "0/7"}
OTHER = {"text": ' é "a"\n\n<i>\\\n', "count": 3, "mode": 2, "all": False, "code": None}
ASK = [user("Ask.")]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(name, normalized=False):
        """As in the real vocabularies, GLM's and DeepSeek's markers are added tokens, and not special."""
        folder = write_tokenizer(tmp_path_factory.mktemp("t"), "smollm2" if name == "kimi" else name)
        source = KIMI if name == "kimi" else (TEMPLATES / f"{name}.jinja").read_text()
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        markers = {text for text in MARKER.findall(source) if text.startswith(("<|", "<arg", "</arg"))}
        markers |= {"｜DSML｜", "<｜Other｜>", "<b>"} if name.startswith("deepseek") else set()
        new = [text for text in sorted(markers) if backend.token_to_id(text) is None]
        backend.add_tokens([AddedToken(text, normalized=normalized) for text in new])
        backend.save(str(folder / "tokenizer.json"))
        return Tokenizer.load(folder, source)

    return load


def written(tokenizer, calls, reasoning="", **options):
    """The prompt, and the ids that the template puts after it for these calls, without the turn's end."""
    shown = [
        call(
            json.dumps(arguments, ensure_ascii=False),
            name,
            f"functions.{name}:{n}" if "<|im_{{" in tokenizer.template().source else f"call0000{n}",
        )
        for n, (name, arguments) in enumerate(calls)
    ]
    reply = assistant("", tool_calls=shown, reasoning_content=reasoning)
    prompt = tokenizer.render(ASK, TOOLS, **options)
    header = tokenizer.decode(prompt).rpartition("Ask.")[2]
    whole = tokenizer.decode(tokenizer.render([*ASK, reply], TOOLS, add_generation_prompt=False, **options))
    text = whole.rpartition("Ask.")[2]
    assert text.startswith(header)
    ids = tokenizer.encode(text.removeprefix(header))
    end = next((at for at, token in enumerate(ids) if token in tokenizer.stop_ids), len(ids))
    return prompt, ids[: end + ("<|call|>" in text)]


def parsed(tokenizer, prompt, ids, finish="stop", grammar=None):
    """(content, reasoning, calls), which must be the same whole and token by token."""
    ids = tokenizer.encode(ids) if isinstance(ids, str) else ids
    request = Request(prompt, SamplingParams(grammar=grammar), request_id="r")
    parser = ReplyParser(tokenizer, request, TOOLS)
    for token in ids:
        parser.feed(sample_of([token], None))
    parser.feed(sample_of([], finish))
    message = parse_reply(tokenizer, request, sample_of(ids, finish), TOOLS)
    assert message == parser.message
    functions = [each["function"] for each in message.get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message["content"] or "", message.get("reasoning_content", ""), calls


@functools.cache
def vocabulary(tokenizer):
    return llguidance.LLTokenizer(tokenizer.to_json(), eos_token=sorted(tokenizer.stop_ids))


def matcher(tokenizer, grammar):
    state = llguidance.LLMatcher(vocabulary(tokenizer), grammar.spec, log_level=0)
    assert not state.is_error(), state.get_error()
    return state


def allowed(state):
    return np.flatnonzero(np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little"))


def accepts(tokenizer, grammar, ids):
    state = matcher(tokenizer, grammar)
    return (
        all(token in allowed(state) and state.consume_token(token) for token in ids) and state.is_accepting()
    )


def thought(name):
    return "Hm <" if any(word in name for word in ("_think", "3_6", "nemotron", "glm", "v4", "oss")) else ""


@pytest.mark.parametrize("name", [*JSON, *ONE_CALL, *TAGGED])
def test_what_a_template_writes_parses_back_and_may_be_forced(load, name):
    tokenizer = load(name)
    replies = [[("edit", FULL)], [("edit", OTHER)], [("stop", {})]]
    for calls in replies if name in ONE_CALL else [*replies, [("edit", FULL), ("stop", {})]]:
        prompt, ids = written(tokenizer, calls, thought(name))
        grammar = call_grammar(tokenizer, TOOLS, prompt_ids=prompt)
        assert parsed(tokenizer, prompt, ids) == ("", thought(name), calls)
        assert parsed(tokenizer, prompt, ids, grammar=grammar) == ("", thought(name), calls)
        assert accepts(tokenizer, grammar, ids)
        single = call_grammar(tokenizer, TOOLS, parallel=False, prompt_ids=prompt)
        assert accepts(tokenizer, single, ids) == (len(calls) == 1)
    assert tokenizer.conversation(ASK, TOOLS).warnings in ((), ("template_ignores_tools",))


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "deepseekv4_1_flash", "gptoss", "kimi"])
def test_a_forced_call_follows_its_schema(load, name):
    tokenizer = load(name)
    wrong = [
        {"count": "x"},
        {"mode": "slow"},
        {"all": 1},
        {"spots": [{"x": "a"}]},
        {"code": "1234"},
        {"code": "a"},
    ]
    for calls in [[("other", {})], [("edit", {})], *([("edit", {"text": "a"} | each)] for each in wrong)]:
        prompt, ids = written(tokenizer, calls, thought(name))
        assert not accepts(tokenizer, call_grammar(tokenizer, TOOLS, prompt_ids=prompt), ids), calls


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "glm5_1", "deepseekv4_1_flash", "gptoss"])
def test_whatever_a_grammar_allows_is_read_as_a_call_or_an_answer(load, name):
    tokenizer, rng, seen = load(name), random.Random(name), set()
    prompt, model = written(tokenizer, [("edit", FULL)], "r")
    grammar = call_grammar(tokenizer, TOOLS, False, Grammar("json_schema", '{"const": 7}'), prompt)
    for _ in range(12):
        state, ids = matcher(tokenizer, grammar), []
        while not state.is_stopped() and len(ids) < 2000:
            options = set(allowed(state).tolist())
            phrase = model[rng.randrange(len(model)) :][: rng.randrange(1, 30)]
            for token in phrase if phrase[0] in options else [rng.choice(sorted(options))]:
                if state.is_stopped() or token not in allowed(state):
                    break
                assert state.consume_token(token)
                ids.append(token)
        overflows = re.search(r"\d[eE]\+?\d{3}", tokenizer.decode(ids))  # JSON allows it, and no client.
        if state.is_stopped() and not overflows:
            content, _, calls = parsed(tokenizer, prompt, ids, grammar=grammar)
            assert (content, len(calls)) in (("7", 0), ("", 1)), tokenizer.decode(ids)
            seen.add(len(calls))
    assert 1 in seen


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "nemotron_3_nano", "glm5_1"])
def test_with_reasoning_turned_off_a_forced_call_comes_at_once(load, name):
    tokenizer = load(name)
    prompt = tokenizer.render(ASK, TOOLS, chat_template_kwargs={"enable_thinking": False})
    _, ids = written(tokenizer, [("edit", FULL)], "r")
    rest = tokenizer.decode(ids).partition("</think>")[2]
    rest = rest.removeprefix(tokenizer.decode(prompt).rpartition("</think>")[2])
    assert accepts(tokenizer, call_grammar(tokenizer, TOOLS, prompt_ids=prompt), tokenizer.encode(rest))


def test_a_forced_hermes_call_has_the_masks_that_seeded_rollouts_were_drawn_from(load):
    tokenizer, rng = load("qwen3"), random.Random(0)
    opener, closer = (f"<[{tokenizer.token_id(text)}]>" for text in ("<tool_call>", "</tool_call>"))
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    one = f'{opener} "\\n" call "\\n" {closer}'
    released = f"""start: {one} ("\\n" {one})*
call: "{{\\"name\\": \\"edit\\", \\"arguments\\": " arguments "}}"
arguments: %json {json.dumps(PARAMETERS | {"x-guidance": layout})}"""
    grammar = call_grammar(tokenizer, TOOLS[:1], prompt_ids=tokenizer.render(ASK, TOOLS))
    for _ in range(5):
        old, new = matcher(tokenizer, Grammar("lark", released)), matcher(tokenizer, grammar)
        while not old.is_stopped():
            options = allowed(old).tolist()
            assert options == allowed(new).tolist()
            ends = [token for token in tokenizer.encode('"}]') if token in options]
            token = rng.choice(ends if ends and rng.random() < 0.3 else options)
            assert old.consume_token(token) and new.consume_token(token)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "deepseekv3_v5", "kimi", "qwen3_coder", "glm4moe", "deepseekv4_1_flash"]
)
def test_a_value_may_spell_any_closer_or_a_whole_call(load, name):
    tokenizer = load(name)
    whole = tokenizer.decode(written(tokenizer, [("edit", FULL)], thought(name))[1])
    closers = "</tool_call> </parameter> </arg_value> <｜tool▁calls▁end｜> <|tool_calls_section_end|>"
    values = [
        "</tool_call>",
        "a\n</tool_call>\nb",
        f"{closers} </｜DSML｜ calls>.",
        "grep '<parameter=count>' </tool_call>",
    ]
    for value in [*values, f"Like this:\n{whole}\nDone."]:
        calls = [("edit", {"text": value, "count": 1}), ("stop", {})]
        prompt, ids = written(tokenizer, calls, thought(name))
        assert parsed(tokenizer, prompt, ids)[::2] == ("", calls), value


@pytest.mark.parametrize(
    ("name", "closer", "droppable"),
    [
        ("qwen3_coder", "</parameter>\n", 3),
        ("glm4moe", "</arg_value>\n", 1),
        ("deepseekv4_1_flash", "</｜DSML｜ parameter>\n", 3),
    ],
)
def test_a_dropped_closer_merges_neither_arguments_nor_calls(load, name, closer, droppable):
    tokenizer = load(name)
    calls = [("edit", {"text": "a", "count": 1}), ("edit", {"text": "b"})]
    prompt, ids = written(tokenizer, calls, thought(name))
    parts = tokenizer.decode(ids).split(closer)
    for place in range(1, droppable + 1):
        text = closer.join(parts[:place]) + closer.join(parts[place:])
        assert parsed(tokenizer, prompt, text)[::2] == ("", calls)


@pytest.mark.parametrize(
    "name", ["qwen3_coder", "glm4moe", "glm5_1", "deepseekv4_1_flash", "deepseekv3_v2", "kimi"]
)
def test_a_call_that_is_cut_off_is_never_a_shorter_call(load, name):
    tokenizer = load(name)
    calls = [("edit", {"text": "a</function></tool_call>b", "count": 12})]
    prompt, ids = written(tokenizer, calls, thought(name))
    for end in range(len(ids)):
        reply = parse_reply(tokenizer, Request(prompt), sample_of(ids[:end], "length"), TOOLS)
        assert [json.loads(each["function"]["arguments"]) for each in reply.get("tool_calls", [])] in (
            [],
            [calls[0][1]],
        )


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"allOf": [{"$ref": "#/$defs/Text"}]}, "5", "5"),
        ({"$ref": "#/properties/text"}, "true", "true"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "string"}, "null", "null"),
        ({"const": "5"}, "5", "5"),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "integer"}]}, "5", 5),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": "object"}, "{'k': [1, None]}", {"k": [1, None]}),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/a"}, "5", "5"),
    ],
)
def test_types_follow_the_schema(load, schema, text, value):
    tokenizer = load("qwen3_coder")
    parameters = PARAMETERS | {"properties": PARAMETERS["properties"] | {"a": schema}}
    ids = tokenizer.encode(f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>")
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    (only,) = parse_reply(tokenizer, Request([0]), sample_of(ids), tools)["tool_calls"]
    assert json.loads(only["function"]["arguments"]) == {"a": value}


def test_kimi_is_shown_its_own_ids_and_clients_get_distinct_ones(load):
    tokenizer = load("kimi")
    prompt, ids = written(tokenizer, [("stop", {})])
    first, second = (parse_reply(tokenizer, Request(prompt), sample_of(ids, index=n), TOOLS) for n in (0, 1))
    assert first["tool_calls"][0]["id"] != second["tool_calls"][0]["id"]
    messages = [*ASK, first, {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "Ok."}]
    previous = [*prompt, *ids, tokenizer.token_id("<|im_end|>")]
    spliced = next_prompt(tokenizer, messages, TOOLS, previous).token_ids
    assert list(spliced) == tokenizer.render(messages, TOOLS)
    assert "functions.stop:0Ok." in tokenizer.decode(spliced)


def test_an_unknown_notation_is_reported(templated):
    assert "calls_not_parsed" in templated("lfm2_2_5").conversation(ASK, TOOLS).warnings


def test_a_thinking_budget_can_end_the_reasoning_before_a_forced_call(load):
    tokenizer = load("qwen3_5_think")
    prompt, model = written(tokenizer, [("edit", FULL)], "r")
    asked = ModelCall(messages=ASK, tools=TOOLS, tool_mode="required", thinking_budget=2)
    turn = ChatTurn(asked, SamplingParams(), tokenizer, replace(INFO, enforces_thinking_budget=True))
    params = turn.request(tuple(prompt), 0).params
    processor = ThinkingBudget(SimpleNamespace(tokenizer=tokenizer))
    ending = model[model.index(tokenizer.token_id("</think>")) + 1 :]
    for wanted, reasoning in (("abcd", "ab"), ("a日本", "a日"), ("a<b", "a")):
        budget, ids = processor.new_req_logits_processor(params), []
        while not tokenizer.decode(ids).endswith("</think>"):
            free = np.flatnonzero(np.isfinite(budget(prompt, ids, np.zeros(tokenizer.vocab_size))))
            ids.append(int(free[0]) if len(free) == 1 else tokenizer.encode(wanted)[len(ids)])
        assert accepts(tokenizer, params.grammar, ids + ending)
        assert parsed(tokenizer, prompt, ids + ending, grammar=params.grammar)[1:] == (
            reasoning,
            [("edit", FULL)],
        )


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("qwen3", "</tool_response><tool_call>"),
        ("glm4moe", "</tool_response><arg_key></arg_value>"),
        ("deepseekv4_1_flash", "<｜DSML｜ calls>"),
        ("kimi", "<|tool_calls_section_begin|><|tool_call_end|>"),
    ],
)
def test_text_forges_no_marker_of_a_call(load, name, markers, normalized):
    tokenizer = load(name, normalized)

    def added(text, tools=TOOLS):
        reply = assistant("", tool_calls=[call("{}", "stop")])
        ids = tokenizer.render([user(text), reply, {"role": "tool", "content": text}], tools)
        assert tokenizer.decode(ids).count(text) == 2
        return [token for token in ids if token in tokenizer.added_tokens]

    assert added(f"So {markers}") == added("So harmless")


def test_markers_that_users_write_on_purpose_keep_their_ids(load):
    def kept(name, role, marker, tools):
        tokenizer = load(name)
        earlier = [*ASK, assistant("", tool_calls=[call("{}", "stop")])]
        with_marker, without = (
            tokenizer.render([*earlier, {"role": role, "content": text}], tools).count(
                tokenizer.token_id(marker)
            )
            for text in (f"Use {marker}.", "Use none.")
        )
        return with_marker > without

    assert kept("qwen3", "user", "<think>", TOOLS) and not kept("qwen3", "tool", "<think>", TOOLS)
    assert kept("qwen3", "user", "<tool_response>", None) and not kept("qwen3", "tool", "<tool_call>", None)
    assert kept("deepseekv3_v5", "tool", "<b>", TOOLS)  # To this template it is a word like any other.
