"""What a request asks for is honoured or refused, or else its reply, its record and the log say so."""

import pytest

from tests.support.chat_clients import PROTOCOLS, Chat, Messages, Responses, scripted_server
from tests.support.chat_models import DIM, write_tokenizer
from trueroll.chat import Tokenizer
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, read_rollouts

COMPLETIONS, CHAT, RESPONSES, MESSAGES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
)
TOKENS, NATIVE = "/inference/v1/generate", "/generate"
HI = {"role": "user", "content": "hi"}
BODIES = {
    COMPLETIONS: {"prompt": [5, 6]},
    CHAT: {"messages": [HI]},
    RESPONSES: {"input": [HI]},
    MESSAGES: {"messages": [HI]},
    TOKENS: {"token_ids": [5, 6]},
    NATIVE: {"input_ids": [5, 6]},
}
OK = "ok<|im_end|>"
CALL = '<tool_call>\n{"name": "dim", "arguments": {"level": 3}}\n</tool_call>'
ANTHROPIC_TOOL = {"name": "dim", "input_schema": {"type": "object"}}


@pytest.fixture
def server(templated):
    with scripted_server(templated("qwen3")) as server:
        yield server


def sent(server, path, fields):
    """The request that reaches the backend."""
    server.backend.play(OK)
    server.post(path, BODIES[path] | fields)
    return server.backend.requests[0]


def prompt(server, path, fields):
    return server.service.tokenizer.decode(sent(server, path, fields).prompt_ids, False)


def refusal(server, path, fields):
    server.backend.play(OK)
    response = server.http.post(path, json=BODIES[path] | fields)
    assert (response.status_code, server.backend.requests) == (400, []), (path, fields)
    return response.json()["error"]["message"]


def test_media_are_refused_on_every_route(server):
    for path in BODIES:
        for name in ("multi_modal_data", "images", "image_data", "audio_data", "prompt_embeds"):
            assert name in refusal(server, path, {name: {"image": "data:,"}})
            sent(server, path, {name: []})


@pytest.mark.parametrize(
    ("path", "history"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")]
)
def test_a_messages_field_that_the_model_would_not_see_is_refused(server, path, history):
    fields = {"images": ["aGk="], "audio": {"id": "a"}, "tools": [DIM], "task": "title", "prefix": True}
    for role in ("user", "assistant"):
        for name, value in (fields | {"clear_at": "next_user_message"}).items():
            assert name in refusal(server, path, {history: [HI | {"role": role, name: value}, HI]})
    sent(server, path, {history: [HI | {"images": []}]})


def test_other_fields_that_would_change_the_output_are_refused(server):
    running = {"type": "tool_result", "tool_use_id": "a", "status": "running"}
    grammar = {"structured_outputs": {"regex": "a"}}
    cases = [
        (CHAT, "task", {"task": "title"}),
        (CHAT, "separate_reasoning", {"separate_reasoning": False}),
        (CHAT, "sampling_logprobs_mode", {"sampling_logprobs_mode": "support"}),
        (RESPONSES, "context", {"reasoning": {"context": "current_turn"}}),
        (RESPONSES, "mode", {"reasoning": {"mode": "pro"}}),
        (RESPONSES, "prewarm", {"prompt_cache_options": {"prewarm": True}}),
        (RESPONSES, "enable_response_messages", {"enable_response_messages": True}),
        (RESPONSES, "allowed_callers", {"tools": [{"name": "f", "allowed_callers": ["programmatic"]}]}),
        (MESSAGES, "allowed_callers", {"tools": [ANTHROPIC_TOOL | {"allowed_callers": ["code_execution"]}]}),
        (MESSAGES, "task_budget", {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}),
        (MESSAGES, "resumption", {"resumption": {"type": "enabled"}}),
        (MESSAGES, "messages", {"messages": [{"role": "user", "content": [running]}]}),
        (TOKENS, "reasoning_ended", {"reasoning_ended": False, "sampling_params": grammar}),
    ]
    for path, name, fields in cases:
        assert name in refusal(server, path, fields)


def test_fields_that_we_have_under_another_name_are_honoured(server):
    no_reasoning = "assistant\n<think>\n\n</think>\n\n"
    assert prompt(server, CHAT, {"reasoning": {"enabled": False}}).endswith(no_reasoning)
    assert prompt(server, CHAT, {"reasoning": {"effort": "none"}}).endswith(no_reasoning)
    effort = {"role": "system", "output_config": {"effort": "none"}}
    assert prompt(server, MESSAGES, {"messages": [effort, HI]}) == prompt(
        server, CHAT, {"reasoning_effort": "none"}
    )
    declined = {"role": "assistant", "content": None, "refusal": "I will not."}
    assert "I will not." in prompt(server, CHAT, {"messages": [HI, declined, HI]})
    examples = ANTHROPIC_TOOL | {"input_examples": [{"level": 77}]}
    assert "77" in prompt(server, MESSAGES, {"tools": [examples]})
    assert '"defer_loading": true' in prompt(server, CHAT, {"tools": [DIM | {"defer_loading": True}]})
    for path in (COMPLETIONS, CHAT):
        assert sent(server, path, {"extra_key": "tenant"}).cache_salt == "tenant"
        server.backend.play(OK)
        assert server.post(path, BODIES[path] | {"rid": "mine"})["id"] == "mine"


@pytest.mark.parametrize(("clear_at", "stays"), [("next_user_message", False), ("never", True)])
def test_a_system_message_is_cleared_at_the_next_user_message(server, clear_at, stays):
    client = Messages(server, base="/episodes/e")
    server.backend.play(OK, OK)
    client.history += [HI, {"role": "system", "content": "BRIEFLY", "clear_at": clear_at}]
    client.ask()
    fork = client.ask("More.").episode["fork"]
    first, second = map(server.service.tokenizer.decode, server.backend.prompts)
    assert ("BRIEFLY" in first, "BRIEFLY" in second, fork is None) == (True, stays, stays)


def test_higher_priority_goes_first_for_sglangs_clients_only(server):
    assert sent(server, NATIVE, {"priority": 5}).priority == -5
    assert sent(server, CHAT, {"priority": 5, "return_meta_info": True}).priority == -5
    assert [sent(server, path, {"priority": 5}).priority for path in (TOKENS, CHAT)] == [5, 5]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("in_a_message", [False, True])
def test_a_billing_line_that_a_proxy_has_joined_forks_nothing(server, protocol, in_a_message):
    for number, separator in enumerate(("\n", "\n\n", " ", "")):
        client = protocol(server, base=f"/episodes/e{number}")
        server.backend.play(OK, OK)
        for turn in range(2):
            billing = (
                f"x-anthropic-billing-header: cc_version=2.1.358.{turn}f; cc_entrypoint=cli; cch={turn};"
            )
            text = f"{billing}{separator}You code."
            if in_a_message or protocol is Chat:
                part = {"type": "input_text" if protocol is Responses else "text", "text": text}
                client.history[:turn] = [{"role": "system", "content": [part] if in_a_message else text}]
                client.ask("Go.")
            else:
                client.ask("Go.", **{"instructions" if protocol is Responses else "system": text})
        assert len(server.get(f"/episodes/e{number}")["rows"]) == 1
        shown = server.service.tokenizer.decode(server.backend.prompts[-1], False)
        assert shown.startswith("<|im_start|>system\nYou code.<|im_end|>")


def test_a_user_may_quote_the_billing_line(server):
    quote = "x-anthropic-billing-header: cch=1;"
    assert quote in prompt(server, CHAT, {"messages": [HI | {"content": quote}]})


FAILED = [
    HI,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "dim"}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "is_error": True}]},
]
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}


@pytest.mark.parametrize(
    ("warning", "path", "fields"),
    [
        ("hosted_tools_left_out", RESPONSES, {"tools": [{"type": "web_search"}]}),
        (
            "tool_grammar_not_enforced",
            RESPONSES,
            {"tools": [{"type": "custom", "name": "f", "format": LARK}]},
        ),
        ("strict_not_enforced", MESSAGES, {"tools": [ANTHROPIC_TOOL | {"strict": True}]}),
        ("thinking_budget_not_enforced", CHAT, {"thinking": {"type": "enabled", "budget_tokens": 5}}),
        ("is_error_not_shown", MESSAGES, {"messages": FAILED}),
        ("extra_calls_left_out", CHAT, {"tools": [DIM], "parallel_tool_calls": False}),
    ],
)
def test_a_warning_is_in_the_reply_and_the_record_and_once_in_the_log(
    tmp_path, caplog, warning, path, fields
):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path / "model", "qwen3"))
    with (
        Recorder(tmp_path / "rows.jsonl") as recorder,
        scripted_server(tokenizer, Episodes(tokenizer, recorder)) as server,
    ):
        for episode in ("a", "b"):
            server.backend.play(f"{CALL}\n{CALL}<|im_end|>")
            reply = server.post(f"/episodes/{episode}{path}", BODIES[path] | fields)
            assert (reply["choices"][0] if path == CHAT else reply)["episode"]["warnings"] == [warning]
    assert [row.turns[0].warnings for row in read_rollouts(tmp_path / "rows.jsonl")] == [(warning,)] * 2
    assert caplog.text.count(warning) == 1


def test_a_failed_result_with_no_text_does_not_read_as_a_success(server):
    assert "<tool_response>\nError\n" in prompt(server, MESSAGES, {"messages": FAILED})


def test_tools_that_the_model_would_never_hear_of_are_refused(templated):
    with scripted_server(templated("smollm2")) as server:
        assert "--chat-template" in refusal(server, CHAT, {"tools": [DIM]})
        described = [{"role": "system", "content": "Call dim to dim the light."}, HI]
        for fields in ({"messages": described}, {"tool_choice": "none"}, {"tool_choice": "required"}):
            sent(server, CHAT, {"tools": [DIM]} | fields)


def test_results_that_the_model_would_not_see_are_refused(tmp_path):
    source = "{% for m in messages if m.role != 'tool' %}{{ m.content }}<|im_end|>{% endfor %}"
    with scripted_server(Tokenizer.load(write_tokenizer(tmp_path, "qwen3"), source)) as server:
        assert "leaves out tool messages" in refusal(server, MESSAGES, {"messages": FAILED})


def test_calls_that_would_come_back_as_text_are_refused(templated):
    with scripted_server(templated("lfm2_2_5")) as server:
        assert "response_template" in refusal(server, CHAT, {"tools": [DIM]})
        sent(server, CHAT, {"tools": [DIM], "tool_choice": "none"})


def test_reasoning_that_cannot_be_hidden_is_refused(templated):
    with scripted_server(templated("gemma4")) as server:
        assert "response_template" in refusal(server, CHAT, {"include_reasoning": False})
        sent(server, CHAT, {})
