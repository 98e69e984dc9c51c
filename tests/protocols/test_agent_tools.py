"""The kinds of tool that Codex and Claude Code declare, through the official clients."""

import anthropic
import openai
import pytest

from tests.support.chat_clients import scripted_server, sdk_options

EMPTY = {"type": "object", "properties": {}}
CODEX_TOOLS = [
    {
        "type": "namespace",
        "name": "functions",
        "description": "",
        "tools": [{"type": "custom", "name": "exec"}],
    },
    {
        "type": "namespace",
        "name": "clock",
        "description": "",
        "tools": [{"type": "function", "name": "sleep", "parameters": EMPTY}],
    },
    {"type": "web_search"},
]
CALLS = (
    '<tool_call>\n{"name": "exec", "arguments": {"input": "a \\"b\\"\\n"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock__sleep", "arguments": {}}\n</tool_call><|im_end|>'
)


@pytest.fixture
def server(templated):
    with scripted_server(templated("qwen2_5")) as server:
        yield server


def last_prompt(server):
    return server.service.tokenizer.decode(server.backend.requests[-1].prompt_ids, False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("declared_in_input", [False, True])
def test_namespaces_and_custom_tools_go_round_and_hosted_ones_are_left_out(server, declared_in_input, stream):
    client = openai.OpenAI(**sdk_options(f"{server.url}/episodes/e/v1"))
    tools, items = CODEX_TOOLS, [{"role": "user", "content": "Go."}]
    if declared_in_input:
        tools, items = [], [{"type": "additional_tools", "role": "developer", "tools": tools}, *items]

    def ask():
        reply = client.responses.create(model="gpt-9", input=items, tools=tools, stream=stream)
        return list(reply)[-1].response if stream else reply

    server.backend.play(CALLS, "Done.<|im_end|>")
    custom, function = ask().output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "exec", 'a "b"\n')
    assert (function.type, function.namespace, function.name) == ("function_call", "clock", "sleep")
    items += [
        custom.to_dict(),
        function.to_dict(),
        {"type": "function_call_output", "call_id": function.call_id, "output": "SECOND"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "FIRST"},
    ]
    assert ask().episode == {"id": "e", "turn": 1, "fork": None, "warnings": ["hosted_tools_left_out"]}
    prompt = last_prompt(server)
    assert prompt.index("FIRST") < prompt.index("SECOND") and "web_search" not in prompt


def test_two_tools_cannot_come_to_share_a_name(server):
    tools = [*CODEX_TOOLS, {"type": "function", "name": "clock__sleep"}]
    assert "Rename" in server.http.post("/v1/responses", json={"input": "Go.", "tools": tools}).text


def test_a_deferred_tool_is_shown_where_it_is_found_and_forks_nothing(server):
    client = anthropic.Anthropic(**sdk_options(f"{server.url}/episodes/e", anthropic))
    tools, messages = [{"name": "search", "input_schema": EMPTY}], [{"role": "user", "content": "Go."}]
    options = {"model": "claude", "max_tokens": 200, "thinking": {"type": "adaptive", "display": "updates"}}
    server.backend.play(
        *(
            f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call><|im_end|>'
            for name in ("search", "found")
        )
    )
    [use] = client.messages.create(messages=messages, tools=tools, **options).content
    tools.append({"name": "found", "description": "LOADED", "input_schema": EMPTY, "defer_loading": True})
    found = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "tool_reference", "tool_name": "found"}],
    }
    messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [found]}]
    reply = client.messages.create(messages=messages, tools=tools, **options)
    assert (reply.episode["fork"], reply.content[0].name) == (None, "found")
    assert "LOADED" in last_prompt(server).partition("<tool_response>")[2]
