"""What each field of the OpenAI, Anthropic and Dynamo protocols does, on a scripted backend."""

import json
from dataclasses import replace

import anthropic
import openai
import pytest

from tests.support.chat_clients import PROTOCOLS, Chat, Messages, Responses, scripted_server
from tests.support.chat_models import DIM, tokenizer_for
from tests.support.scripted import ScriptedBackend
from tests.support.served import serving
from trueroll.core import BackendError
from trueroll.protocols.anthropic import MessagesRequest
from trueroll.protocols.chat_completions import ChatRequest
from trueroll.protocols.completions import CompletionRequest
from trueroll.protocols.responses import ResponsesRequest

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "hi"}]
BODIES = {
    COMPLETIONS: {"prompt": [5, 6]},
    CHAT: {"messages": HI},
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": HI},
}
CALL = '<tool_call>\n{"name": "dim", "arguments": {"level": 3}}\n</tool_call>'
IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


@pytest.fixture(scope="module")
def qwen_tokenizer(tmp_path_factory):
    return tokenizer_for(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture(scope="module")
def server(qwen_tokenizer):
    with scripted_server(qwen_tokenizer, info={"max_model_len": 2000}) as server:
        yield server


def sent(server, path, fields=None, reply="ok<|im_end|>", **options):
    """The request that reaches the backend."""
    server.backend.play(reply)
    server.post(path, BODIES[path] | (fields or {}), **options)
    return server.backend.requests[0]


def prompt_text(server):
    return server.service.tokenizer.decode(server.backend.prompts[-1])


@pytest.mark.parametrize(
    ("path", "model"),
    list(zip(BODIES, (CompletionRequest, ChatRequest, ResponsesRequest, MessagesRequest), strict=True)),
)
def test_a_null_field_is_an_absent_field(server, path, model):
    nulls = dict.fromkeys([*model.model_fields, *model.refused, "store", "user"]) | BODIES[path]
    with_nulls, without = sent(server, path, nulls), sent(server, path)
    random_ids = {"request_id": "", "affinity_key": ""}  # Each request began an episode of its own.
    assert replace(with_nulls, **random_ids) == replace(without, **random_ids)


def test_top_logprobs_absent_null_and_zero_give_the_same_logprobs(server):
    server.backend.play(*[[65, 66]] * 3)
    for fields in ({}, {"top_logprobs": None}, {"top_logprobs": 0}):
        [choice] = server.post(CHAT, {"messages": HI, "logprobs": True} | fields)["choices"]
        entries = choice["logprobs"]["content"]
        assert [(one["logprob"], one["top_logprobs"]) for one in entries] == [(-0.125, []), (-0.25, [])]


@pytest.mark.parametrize(
    "fields",
    [
        {"return_token_ids": True},
        {"return_tokens_as_token_ids": True, "logprobs": True},
        {"nvext": {"extra_fields": ["engine_data"]}},
    ],
)
def test_asking_for_ids_in_any_form_puts_gyms_fields_on_the_message(server, fields):
    server.backend.play([65, 66], [65])
    message = server.post(CHAT, {"messages": HI} | fields)["choices"][0]["message"]
    assert message["prompt_token_ids"] == server.backend.prompts[0]
    assert (message["generation_token_ids"], message["generation_log_probs"]) == ([65, 66], [-0.125, -0.25])
    assert "token_ids" not in json.dumps(server.post(CHAT, {"messages": HI})["choices"][0]["message"])


@pytest.mark.parametrize("path", BODIES)
def test_sampling_fields_reach_the_backend(server, path):
    fields = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 7, "max_tokens": 9}
    request = sent(server, path, fields | {"vllm_xargs": {"a": 1}, "cache_salt": "v3", "priority": 2})
    assert request.params.to_json() == fields | {"extra_args": {"a": 1}, "return_sampling_mask": False}
    assert (request.cache_salt, request.priority) == ("v3", 2)


@pytest.mark.parametrize("path", BODIES)
def test_a_session_id_in_the_body_stands_for_the_header(server, path):
    in_body = sent(server, path, {"session_id": path[4:8]}, headers={"X-Session-ID": "other"})
    assert in_body.affinity_key is not None
    assert in_body.affinity_key == sent(server, path, headers={"X-Session-ID": path[4:8]}).affinity_key


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_include_reasoning_is_honoured_on_every_chat_route(server, path):
    server.backend.play(*["<think>\nponder\n</think>\n\nok<|im_end|>"] * 2)
    replies = [server.post(path, BODIES[path] | {"include_reasoning": shown}) for shown in (True, False)]
    assert ["ponder" in json.dumps(reply) for reply in replies] == [True, False]


def test_only_completions_has_a_default_output_limit(server):
    assert [sent(server, path).params.max_tokens for path in BODIES] == [16, None, None, None]
    assert sent(server, CHAT, {"max_tokens": 5, "max_completion_tokens": 3}).params.max_tokens == 3


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt is empty"),
        (COMPLETIONS, {"prompt": [999999]}, "out of vocabulary"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": [[5], [6]], "nvext": {"extra_fields": ["engine_data"]}}, "exactly one"),
        (CHAT, {"custom_logit_processor": "gASV"}, "custom_logit_processor"),
        (CHAT, {"return_sampling_mask": True}, "return_sampling_mask"),
        (CHAT, {"session_params": {"id": "a"}}, "session_params"),
        (RESPONSES, {"previous_input_messages": HI}, "previous_input_messages"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "a"}}, "thread"),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_tokens": 0}, "at least 1"),
        (CHAT, {"max_tokens": "many"}, "valid integer"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "is empty"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [DIM], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g'"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "schema"),
        (
            CHAT,
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "keep one",
        ),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        (CHAT, {"required_prefix_token_ids": [7, 7]}, "required_prefix_token_ids"),
        (CHAT, {"nvext": {"max_thinking_tokens": 0}}, "max_thinking_tokens"),
        (CHAT, {"nvext": {"token_data": [5]}, "required_prefix_token_ids": [5]}, "token_data"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"n": 2}, "n is 2"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0].type"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "thinking"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_never_reads_as_overflow(server, path, fields, named):
    for stream in (False, True):
        server.backend.play()
        response = server.http.post(path, json=BODIES[path] | fields | {"stream": stream})
        assert response.status_code == 400
        assert named in response.json()["error"]["message"]
        assert "max_tokens" not in response.text and "context length" not in response.text
        assert not server.backend.requests


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_errors_are_those_of_each_sdk(server, protocol, stream):
    sdk = anthropic if protocol is Messages else openai
    with pytest.raises(sdk.BadRequestError, match="maximum context length is 2000 tokens") as refusal:
        protocol(server, stream).ask("x" * 2000)
    if protocol is Messages:
        assert refusal.value.body["type"] == "error"
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
        assert refusal.value.body["error"]["message"].startswith("prompt is too long: 20")
    with pytest.raises(sdk.NotFoundError):
        protocol(server, stream).ask("hi", model="another")


class Failing(ScriptedBackend):
    async def stream(self, request):
        yield self.piece(request, 0, [65], 0, None)
        if request.params.seed is None:
            raise BackendError("The engine broke.")
        await self.server.service.abort(lambda request_id: True)  # As the abort routes do.
        yield self.piece(request, 0, [66], 1, "abort")


@pytest.fixture(scope="module")
def failing(qwen_tokenizer):
    with serving(Failing([]), qwen_tokenizer) as server:
        server.backend.server = server
        yield server


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_failure_in_mid_stream_reaches_the_client_and_records_nothing(failing, protocol):
    with pytest.raises((openai.APIError, anthropic.APIError), match="The engine broke"):
        protocol(failing, True, base="/episodes/broken").ask("hi")
    assert failing.http.get("/episodes/broken").status_code == 404


def test_an_abort_says_so_within_each_protocols_vocabulary(failing):
    completion, chat, response, message = (
        failing.post(path, body | {"seed": 1, "return_token_ids": True}) for path, body in BODIES.items()
    )
    assert completion["choices"][0].items() >= {"finish_reason": "abort", "token_ids": [65, 66]}.items()
    assert chat["choices"][0]["finish_reason"] == "length" and chat["choices"][0]["stop_reason"] == "abort"
    assert (response["status"], response["stop_reason"]) == ("incomplete", "abort")
    assert (message["stop_reason"], message["generation_token_ids"]) == ("pause_turn", [65, 66])


def test_tool_choice_none_shows_the_tools_and_parses_no_call(server):
    server.backend.play(CALL + "<|im_end|>")
    answer = Chat(server, tools=[DIM]).ask("Dim.", tool_choice="none")
    assert (answer.text, answer.calls) == (CALL, [])
    assert "Dim the lights." in prompt_text(server)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_without_parallel_calls_the_first_is_returned_and_all_ids_are_kept(server, protocol, stream):
    ids, _ = server.backend.play(f"{CALL}\n{CALL.replace('3', '4')}<|im_end|>", "ok<|im_end|>")
    single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    client = protocol(server, stream, tools=[DIM])
    answer = client.ask("Dim.", **single if protocol is Messages else {"parallel_tool_calls": False})
    assert answer.calls == [("dim", {"level": 3})]
    client.add_result(answer.call_ids[0], "dimmed")
    client.ask()
    before, after = server.backend.prompts
    assert after[: len(before) + len(ids)] == before + ids


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning_effort": "none"}),
        (CHAT, {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}),
        (CHAT, {"thinking": {"type": "disabled"}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}),
    ],
)
def test_reasoning_settings_reach_the_template(server, path, fields):
    sent(server, path, fields)
    assert prompt_text(server).endswith("assistant\n<think>\n\n</think>\n\n")
    sent(server, path)
    assert prompt_text(server).endswith("assistant\n")


@pytest.mark.parametrize("stream", [False, True])
def test_hidden_reasoning_keeps_its_ids(server, stream):
    [ids] = server.backend.play("<think>\nhm\n</think>\n\n7<|im_end|>")
    answer = Chat(server, stream).ask("Prime?", include_reasoning=False, return_token_ids=True)
    assert (answer.reasoning, answer.text, answer.tokens["generation_token_ids"]) == ("", "7", ids)


def test_a_thinking_budget_is_enforced_by_its_processor_or_reported(server, qwen_tokenizer):
    fields = {"thinking": {"type": "enabled", "budget_tokens": 5}}
    server.backend.play([65])
    assert Messages(server).ask("hi", **fields).episode["warnings"] == ["thinking_budget_not_enforced"]
    loaded = {"enforces_thinking_budget": True}
    with scripted_server(qwen_tokenizer, info=loaded) as budgeted:
        assert sent(budgeted, MESSAGES, fields).params.extra_args == {"thinking_budget": 5}


def test_a_coding_agents_request_goes_on_from_its_last_turn(server):
    client = Messages(server, True, base="/episodes/coder/v1", tools=[DIM])
    client.model = "claude-anything"
    first, _ = server.backend.play(f"<think>\nhm\n</think>\n\n{CALL}<|im_end|>", "Done.<|im_end|>")

    def fields(call):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={call};"}
        return {
            "system": [
                billing,
                {"type": "text", "text": "You code.", "cache_control": {"type": "ephemeral"}},
            ],
            "thinking": {"type": "adaptive"},
            "metadata": {"user_id": "u"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }

    client.add_result(client.ask("Dim.", **fields(1)).call_ids[0], "dimmed")
    client.history[-1]["content"].append({"type": "text", "text": "Then stop."})
    counted = client.sdk.messages.count_tokens(**client.prompt_fields(), extra_body=fields(2))
    assert client.ask(**fields(3)).episode == {"id": "coder", "turn": 1, "fork": None, "warnings": []}
    before, after = server.backend.prompts
    assert after[: len(before) + len(first)] == before + first
    assert counted.input_tokens == len(after)
    assert "dimmed\n</tool_response><|im_end|>\n<|im_start|>user\nThen stop." in prompt_text(server)


def test_a_last_assistant_message_is_continued_on_anthropics_route(server):
    sent(server, MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "The answer is"}]})
    assert prompt_text(server).endswith("The answer is")


def test_neighbouring_messages_of_one_role_are_one_turn_on_anthropics_route(server):
    halves = [{"role": "assistant", "content": text} for text in ("It is ", "seven.")]
    sent(server, MESSAGES, {"messages": [*HI, *halves, *HI]})
    assert "assistant\nIt is seven.<|im_end|>" in prompt_text(server)


@pytest.mark.parametrize("path", BODIES)
def test_a_backend_that_returns_no_logprobs_is_an_error_and_no_empty_row(server, monkeypatch, path):
    piece = server.backend.piece
    monkeypatch.setattr(server.backend, "piece", lambda *given: replace(piece(*given), logprobs=[]))
    server.backend.play([65, 66])
    response = server.http.post(path, json=BODIES[path], headers={"X-Session-ID": "bare"})
    assert (response.status_code, server.http.get("/episodes/bare").status_code) == (500, 404)
    assert "0 entries in logprobs" in response.json()["error"]["message"]


def test_anthropics_stop_reasons(server):
    def stop(reply, **fields):
        server.backend.play(reply)
        message = server.post(MESSAGES, {"messages": HI, "max_tokens": 5000} | fields)
        return message["stop_reason"], message["stop_sequence"]

    assert stop("ok<|im_end|>") == ("end_turn", None)
    assert stop("a; b", stop_sequences=[";"]) == ("stop_sequence", ";")
    assert stop("long", max_tokens=2) == ("max_tokens", None)
    assert stop("x" * 2000) == ("model_context_window_exceeded", None)


@pytest.mark.parametrize("reply", ["<think>\nhm\n</think>\n\nab" + CALL + "cd", CALL], ids=["text", "call"])
def test_responses_logprobs_cover_every_id_for_every_chunking(server, reply):
    body = {"input": "hi", "tools": [DIM], "include": ["message.output_text.logprobs"], "request_id": "r"}
    [ids] = server.backend.play(reply + "<|im_end|>")
    plain = server.post(RESPONSES, body)
    message = next(item for item in plain["output"] if item["type"] == "message")
    assert [entry["token_id"] for entry in message["content"][0]["logprobs"]] == ids
    assert (plain["usage"]["output_tokens_details"]["reasoning_tokens"] > 0) == ("<think>" in reply)
    for chunk in (1, 7):
        server.backend.play(ids, chunk=chunk)
        events = server.events(RESPONSES, body)
        assert events[-1]["response"]["output"] == plain["output"]
        deltas = [event for event in events if event["type"] == "response.output_text.delta"]
        assert [entry["token_id"] for event in deltas for entry in event["logprobs"]] == ids


def test_responses_instructions_lead_the_prompt(server):
    server.backend.play("ok<|im_end|>")
    Responses(server).ask("hi", instructions="Be brief.")
    assert prompt_text(server).startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_a_gateway_passes_adapters_routing_and_experts_through(qwen_tokenizer):
    with scripted_server(qwen_tokenizer, info={"chat_only": True, "takes_lora_names": True}) as gateway:
        piece = gateway.backend.piece
        gateway.backend.piece = lambda *given: replace(piece(*given), routed_experts="opaque")
        fields = {"model": "adapter", "return_token_ids": True, "return_routed_experts": True}
        first, _ = gateway.backend.play("ok<|im_end|>", "ok<|im_end|>")
        client = Chat(gateway, headers={"X-Session-ID": "s1"}, keeps_tokens=True)
        client.ask("hi", **fields)
        client.ask("more", **fields)
        assert client.history[1]["routed_experts"] == "opaque"
        request = gateway.backend.requests[1]
    assert (request.lora_name, request.affinity_key, request.return_routed_experts) == ("adapter", "s1", True)
    assert request.conversation["messages"][1] == {"role": "assistant", "content": "ok"}
    assert request.conversation["required_prefix_token_ids"] == gateway.backend.prompts[0] + first


def test_without_a_tokenizer_ids_work_and_text_is_refused_by_name():
    with serving(ScriptedBackend([[7, 8]])) as server:
        [choice] = server.post(COMPLETIONS, {"prompt": [5], "logprobs": 0, "return_token_ids": True})[
            "choices"
        ]
        assert (choice["token_ids"], choice["logprobs"]["tokens"]) == ([7, 8], ["token_id:7", "token_id:8"])
        for path, fields, named in [
            (COMPLETIONS, {"prompt": "hi"}, "prompt"),
            (COMPLETIONS, {"echo": True}, "echo"),
            (COMPLETIONS, {"stop": "."}, "stop"),
            (CHAT, {}, "messages"),
            (RESPONSES, {}, "input"),
            (MESSAGES, {}, "messages"),
        ]:
            response = server.http.post(path, json=BODIES[path] | fields)
            assert response.status_code == 400
            assert response.json()["error"]["message"].startswith(f"{named} needs a tokenizer")
