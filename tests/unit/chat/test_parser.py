import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat_models import DIM, assistant, call, sample_of, user, write_tokenizer
from tests.support.template_sweep import written_by_model
from tests.support.versions import is_older, skip_below
from trueroll.chat import ReplyParser, Tokenizer, call_grammar, parse_reply
from trueroll.core import Grammar, ModelError, Request, SamplingParams

RAW = '{"level":0.50,"fade":false}'
HERMES = f'<tool_call>\n{{"name": "dim", "arguments": {RAW}}}\n</tool_call>'
LLAMA = f'{{"name": "dim", "parameters": {RAW}}}'
MISTRAL = f"[TOOL_CALLS]dim[ARGS]{RAW}"
SPEC = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"},
        "tool_calls": {
            "open": "<do>",
            "close": "</do>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}
DO = f'<do>{{"name": "dim", "arguments": {RAW}}}</do>'


@pytest.fixture(scope="module")
def load(templated, tmp_path_factory):
    custom = Tokenizer.load(write_tokenizer(tmp_path_factory.mktemp("spec"), "qwen3", response_template=SPEC))

    def by_name(name):
        if name != "spec":
            return templated(name)
        skip_below("transformers", "5.15")
        return custom

    return by_name


def parse(tokenizer, text, chunk=10**6, tools=(DIM,), **params):
    """(content, reasoning, calls), checking on the way that the deltas add up to the message."""
    ids = tokenizer.encode(text) if isinstance(text, str) else text
    request = Request(tokenizer.render([user("a")]), SamplingParams(**params), request_id="r")
    finish = "stop" if ids and ids[-1] in tokenizer.stop_ids else "length"
    parser, deltas = ReplyParser(tokenizer, request, tools), []
    for start in range(0, max(len(ids), 1), chunk):
        deltas += parser.feed(
            sample_of(ids[start : start + chunk], finish if start + chunk >= len(ids) else None)
        )
    message = parser.message
    assert message == parse_reply(tokenizer, request, sample_of(ids, finish), tools)
    content, reasoning = (
        "".join(d.text for d in deltas if d.kind == kind) for kind in ("content", "reasoning")
    )
    calls = [delta.call for delta in deltas if delta.call]
    assert (message["content"] or "", message.get("reasoning_content", "")) == (content, reasoning)
    assert message.get("tool_calls", []) == [each.to_json() for each in calls]
    assert len({each.id for each in calls}) == len(calls)
    return content, reasoning, [(each.name, each.arguments) for each in calls]


ONE = [("dim", RAW)]


@pytest.mark.parametrize("chunk", [1, 2, 7])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen2_5", f"Sure.\n{HERMES}\n{HERMES}<|im_end|>", ("Sure.", "", ONE * 2)),
        ("qwen2_5", f"A\n{HERMES}\nB", ("A\nB", "", ONE)),
        ("qwen2_5", "  7 \n<|im_end|>", ("  7 \n", "", [])),
        ("qwen2_5", "<think>a</think>b", ("<think>a</think>b", "", [])),
        ("qwen2_5", HERMES.removesuffix("</tool_call>"), ("", "", ONE)),
        ("qwen2_5", '<tool_call>{"name": "dim"}</tool_call>', ("", "", [("dim", "{}")])),
        ("qwen2_5", '<tool_call>{"arguments": "{ }", "name": "f"}</tool_call>', ("", "", [("f", "{ }")])),
        (
            "qwen2_5",
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            ("", "", [("f", '{"a": "</tool_call>"}')]),
        ),
        ("qwen3", f"<think>\nsmall one\n</think>\n\n{HERMES}<|im_end|>", ("", "small one", ONE)),
        ("qwen3", "A<think>b</think>C", ("AC", "b", [])),
        ("qwen3", f"<think>\nmaybe {HERMES}", ("", f"maybe {HERMES}", [])),
        ("qwen3_5_think", "opened by the prompt\n</think>\n\n7", ("7", "opened by the prompt", [])),
        ("llama3_1", f"{LLAMA}<|eot_id|>", ("", "", ONE)),
        ("llama3_1", f"<|python_tag|>{LLAMA}; {LLAMA}<|eom_id|>", ("", "", ONE * 2)),
        ("llama3_1", '{"name": "Ada"}<|eot_id|>', ('{"name": "Ada"}', "", [])),
        ("llama3_1", f"Use {LLAMA}", (f"Use {LLAMA}", "", [])),
        ("mistral_medium_3_5", f"[THINK]a[/THINK]b{MISTRAL}{MISTRAL}</s>", ("b", "a", ONE * 2)),
        ("mistral_medium_3_5", f'[TOOL_CALLS] [{{"name": "dim", "arguments": {RAW}}}]</s>', ("", "", ONE)),
        ("spec", f"<think>\na\n</think>\n\nb\n{DO}{DO}<|im_end|>", ("b", "a", ONE * 2)),
        ("spec", "A<think>b</think>C<|im_end|>", ("AC", "b", [])),
    ],
)
def test_replies_parse_alike_in_any_chunks(load, name, text, expected, chunk):
    assert parse(load(name), text, chunk) == expected


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "dim", "arguments": {"level": }}',
        '{"name": "dim", "arguments": {"level": NaN}}',
        '{"name": "dim", "arguments": {"level": 1e999}}',
        '{"name": "dim", "arguments": {"room": "\\ud800"}}',
        '{"name": "dim", "arguments": [1]}',
        '{"name": 5, "arguments": {}}',
        '{"name": "\\ud800", "arguments": {}}',
        '{"name": "dim", "arguments": {"room": "cut',
        "[1]",
        "",
        pytest.param("[" * 3000, id="deep"),
    ],
)
@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("qwen2_5", "Hm. <tool_call>%s</tool_call> ok"),
        ("llama3_1", "%s"),
        ("mistral_medium_3_5", "Hm. [TOOL_CALLS]%s"),
        ("spec", "Hm. <do>%s</do> ok"),
    ],
)
def test_a_malformed_call_comes_back_as_text(load, name, frame, body):
    assert parse(load(name), frame % body, 3) == (frame % body, "", [])


@pytest.mark.parametrize(("name", "text"), [("qwen2_5", HERMES), ("llama3_1", LLAMA), ("spec", DO)])
def test_without_tools_a_call_is_text(load, name, text):
    assert parse(load(name), text, tools=None) == (text, "", [])


def test_a_stop_string_ends_the_reply(load):
    assert parse(load("qwen2_5"), HERMES, 2, stop=["</tool_call>"]) == ("", "", ONE)


def test_reasoning_tokens_are_counted(load):
    tokenizer = load("qwen3")
    parser = ReplyParser(tokenizer, Request(tokenizer.render([user("a")])))
    parser.feed(sample_of(tokenizer.encode("<think>abc</think>de<|im_end|>")))
    assert parser.reasoning_tokens == 5


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_2", "mistral_medium_3_5"])
def test_what_a_template_writes_for_a_call_parses_back(load, name):
    arguments = {"level": 0.5, "fade": False, "room": "12\nhall"}
    reply = assistant("", tool_calls=[call(json.dumps(arguments))])
    text = written_by_model(load(name), [user("Ask.")], [DIM], reply, [], "hall")
    content, _, ((tool, parsed),) = parse(load(name), text)
    assert (content, tool, json.loads(parsed)) == ("", "dim", arguments)


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "gemma4"])
def test_the_response_templates_of_trl_parse_their_own_calls(tmp_path, name):
    from trl import chat_template_utils

    skip_below("transformers", "5.15")
    spec = getattr(chat_template_utils, f"{name}_template")
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, name, response_template=spec))
    reply = assistant("", tool_calls=[call('{"level": 0.5, "room": "hall"}')])
    text = written_by_model(
        tokenizer, [user("Ask.")], [DIM], reply, [{"role": "tool", "content": "r"}], "hall"
    )
    content, _, ((tool, parsed),) = parse(tokenizer, text, 2)
    assert (content, tool, json.loads(parsed)) == ("", "dim", {"level": 0.5, "room": "hall"})


@pytest.mark.skipif(not is_older("transformers", "5.15"), reason="runs at the lowest pins")
def test_a_response_template_names_the_transformers_that_it_needs(tmp_path):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, "qwen3", response_template=SPEC))
    with pytest.raises(ModelError, match=r"response_template .* needs transformers 5\.15 or newer, and 5\."):
        parse(tokenizer, DO)


THOUGHT = "<|channel|>analysis<|message|>Maybe 5. No, 4.<|end|><|start|>assistant"
ASKED = ("", "Maybe 5. No, 4.", [("dim", '{"level":0.50}')])


@pytest.mark.parametrize("chunk", [1, 3, 10**6])
@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        (THOUGHT + "<|channel|>final<|message|>4<|return|>", ("4", "Maybe 5. No, 4.", [])),
        (THOUGHT + ' to=functions.dim<|channel|>commentary json<|message|>{"level":0.50}<|call|>', ASKED),
        (
            THOUGHT
            + '<|channel|>commentary to=functions.dim <|constrain|>json<|message|>{"level":0.50}<|call|>',
            ASKED,
        ),
        (THOUGHT + "<|channel|>fin", ("", "Maybe 5. No, 4.", [])),
        ("<|channel|>analysis<|message|>Maybe", ("", "Maybe", [])),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>4",
            ("Wait.\n4", "", []),
        ),
        ('<|channel|>commentary to=functions.dim<|message|>{"le', ('to=functions.dim {"le', "", [])),
        ("No header<|return|>", ("No header", "", [])),
    ],
)
def test_the_channels_of_gpt_oss_are_kept_apart_with_no_response_template(templated, text, parsed, chunk):
    assert parse(templated("gptoss"), text, chunk) == parsed


def test_a_continued_message_of_gpt_oss_is_content(templated):
    tokenizer = templated("gptoss")
    request = Request(tokenizer.render([user("Count."), assistant("1, 2")], continue_final_message=True))
    assert parse_reply(tokenizer, request, sample_of(tokenizer.encode(", 3<|return|>")))["content"] == ", 3"


def test_reasoning_between_unknown_marks_is_reported(templated):
    warned = {
        name: templated(name).conversation([user("a")]).warnings
        for name in ("gemma4", "gptoss", "qwen3", "llama3")
    }
    assert warned == {"gemma4": ("reasoning_not_parsed",), "gptoss": (), "qwen3": (), "llama3": ()}


FRAGMENTS = [
    *(HERMES, LLAMA, MISTRAL, DO, RAW, "<tool_call>", "</tool_call>", "<tool", "<think>", "</think>", "</th"),
    *(
        "[TOOL_CALLS]",
        "[ARGS]",
        "[THINK]",
        "<|python_tag|>",
        "<do>",
        "</do>",
        "<function=dim>",
        "</function>",
    ),
    *("<parameter=level>", "</parameter>", '"name":', *'{}[]",; \n\\X日'),
]


@settings(max_examples=300)
@given(
    st.sampled_from(["qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "spec"]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    st.integers(1, 9),
)
def test_any_reply_parses_alike_whole_and_streamed_and_loses_no_text(load, name, text, chunk):
    content, reasoning, calls = parse(load(name), text, chunk)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
    assert (content + reasoning + "".join(map("".join, calls))).count("X") == text.count("X")


SCHEMAS = st.recursive(
    st.sampled_from([None, True, 5, "string", "number", "null"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "anyOf", "oneOf", "properties"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(SCHEMAS, st.sampled_from(["1", "None", "[1", "x"]))
def test_no_schema_of_a_tool_breaks_the_parser(load, schema, value):
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}
    text = f"<tool_call><function=f><parameter=a>{value}</parameter></function></tool_call>"
    ((_, arguments),) = parse(load("qwen3_coder"), text, tools=[tool])[2]
    assert json.loads(arguments)["a"] in (value, {"1": 1}.get(value))


@pytest.mark.parametrize(
    ("name", "text"), [("qwen3", HERMES), ("llama3_1", LLAMA), ("mistral_medium_3_5", MISTRAL)]
)
def test_the_grammar_for_a_forced_call_takes_calls_only(load, name, text):
    llguidance = pytest.importorskip("llguidance")
    tokenizer = load(name)
    vocabulary = llguidance.LLTokenizer(tokenizer.to_json(), eos_token=tokenizer.eos_token_id)

    def accepts(reply, **options):
        matcher = llguidance.LLMatcher(
            vocabulary, call_grammar(tokenizer, [DIM], **options).spec, log_level=0
        )
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(reply)) and matcher.is_accepting()

    good = text.replace(RAW, '{"level": 3}')
    twice = good + "\n" * (name == "qwen3") + good
    assert accepts(good) and not accepts(good.replace("dim", "off")) and not accepts("7")
    assert accepts(twice) == (name != "llama3_1") and not accepts(twice, parallel=False)
    assert accepts("7", otherwise=Grammar("json_schema", '{"type": "integer"}'))


@pytest.mark.parametrize(
    "name", ["gptoss", "glm4moe", "gemma4", "qwen3_coder", "mistral_medium_3_5", "llama3_1"]
)
def test_spoilt_ids_of_a_call_parse_alike_whole_and_streamed(tmp_path, name):
    from trl import chat_template_utils

    spec = getattr(chat_template_utils, f"{name}_template") if name.startswith("g") else None
    if spec:
        skip_below("transformers", "5.15")
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, name, response_template=spec))
    reply = assistant("", reasoning_content="hm", tool_calls=[call('{"level": 0.5, "room": "hall"}')])
    text = written_by_model(
        tokenizer, [user("Ask.")], [DIM], reply, [{"role": "tool", "content": "r"}], "hall"
    )
    rng, with_calls = random.Random(name), 0
    for _ in range(40):
        ids = tokenizer.encode(text) * rng.randint(1, 2)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(ids))
            new = rng.choice([ids, list(tokenizer.added_tokens), range(tokenizer.vocab_size + 9)])
            ids[place : place + rng.randrange(3)] = rng.choices(new, k=rng.randrange(3))
        calls = parse(tokenizer, ids, rng.randint(1, 9))[2]
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
        with_calls += bool(calls)
    assert 0 < with_calls < 40
