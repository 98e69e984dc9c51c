"""The official SDKs behind one face, so that a case runs on every chat protocol, plain and streamed.

Each client keeps its history as an agent does: it sends back what the SDK gave it, less any token fields.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.scripted import ScriptedBackend
from tests.support.served import serving
from trueroll.core.items import TOKEN_FIELDS


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list  # (name, parsed arguments)
    cut: bool  # By the output limit.
    tokens: dict  # NeMo Gym's three fields, if they were asked for.
    call_ids: list = field(compare=False)
    episode: dict = field(compare=False)
    text_deltas: list = field(compare=False)


def sdk_options(url, sdk=openai):
    """Replies must validate as the SDK's own types."""
    return {
        "base_url": url,
        "api_key": "unused",
        "max_retries": 0,
        "http_client": sdk.DefaultHttpxClient(trust_env=False, verify=False, timeout=240),
        "_strict_response_validation": True,
    }


class Client:
    def __init__(self, server, stream=False, *, base="", headers=None, tools=(), keeps_tokens=False):
        self.history, self.stream, self.tools = [], stream, list(tools)
        self.model, self.keeps_tokens = server.service.model_name, keeps_tokens
        self.sdk = self.connect(server.url + base).with_options(default_headers=headers)

    def connect(self, root):
        return openai.OpenAI(**sdk_options(f"{root}/v1"))

    def ask(self, text=None, *, max_tokens=200, stop=None, force=None, schema=None, **extra):
        """`force` is a tool's name, or True for any tool. `extra` goes into the body as it is."""
        if text is not None:
            self.history.append({"role": "user", "content": text})
        self.deltas = []
        return self.send(max_tokens, stop, force, schema, extra)

    def remember(self, entry):
        dropped = () if self.keeps_tokens else TOKEN_FIELDS
        self.history.append({key: value for key, value in entry.items() if key not in dropped})

    def answer(self, text, reasoning, calls, cut, holder, episode):
        tokens = {key: holder[key] for key in TOKEN_FIELDS if key in holder}
        parsed = [(name, arguments) for _, name, arguments in calls]
        return Answer(text, reasoning, parsed, cut, tokens, [call[0] for call in calls], episode, self.deltas)


def given(**fields):
    return {name: value for name, value in fields.items() if value}


class Chat(Client):
    def send(self, max_tokens, stop, force, schema, extra):
        named = {"type": "function", "function": {"name": force}}
        fields = given(
            tools=self.tools,
            stop=stop,
            tool_choice="required" if force is True else force and named,
            response_format=schema
            and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        )
        fields |= {"model": self.model, "messages": self.history, "max_completion_tokens": max_tokens}
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in self.sdk.chat.completions.create(**fields, extra_body=extra, stream=True):
                state.handle_chunk(chunk)
                self.deltas += filter(None, [chunk.choices[0].delta.content])
            choice, episode = state.current_completion_snapshot.choices[0], chunk.choices[0].episode
        else:
            choice = self.sdk.chat.completions.create(**fields, extra_body=extra).choices[0]
            episode = choice.episode
        message = choice.message.to_dict()
        self.remember(message)
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments))
            for call in choice.message.tool_calls or ()
        ]
        assert choice.finish_reason in ("length", "tool_calls" if calls else "stop")
        assert message.get("reasoning") == message.get("reasoning_content")
        text, reasoning = message["content"] or "", message.get("reasoning") or ""
        return self.answer(text, reasoning, calls, choice.finish_reason == "length", message, episode)

    def add_result(self, call_id, text):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})


class Responses(Client):
    def send(self, max_tokens, stop, force, schema, extra):
        fields = given(
            tools=[{"type": "function", **tool["function"]} for tool in self.tools],
            tool_choice="required" if force is True else force and {"type": "function", "name": force},
            text=schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
        )
        fields |= {"model": self.model, "input": self.history, "max_output_tokens": max_tokens}
        fields["extra_body"] = given(stop=stop) | extra
        if self.stream:
            with self.sdk.responses.stream(**fields) as stream:
                events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            self.deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            response = events[-1].response
            items = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
            assert [item["id"] for item in items] == [item.id for item in response.output]
            assert "".join(self.deltas) == response.output_text
        else:
            response = self.sdk.responses.create(**fields)
            items = [item.to_dict() for item in response.output]
        for item in items:
            self.remember(item)
        reasoning = "".join(part["text"] for item in items for part in item.get("summary", ()))
        calls = [
            (item["call_id"], item["name"], json.loads(item["arguments"]))
            for item in items
            if item["type"] == "function_call"
        ]
        cut = response.status == "incomplete"
        return self.answer(response.output_text, reasoning, calls, cut, items[-1], response.episode)

    def add_result(self, call_id, text):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})


class Messages(Client):
    def connect(self, root):
        return anthropic.Anthropic(**sdk_options(root, anthropic))

    def prompt_fields(self):
        described = (tool["function"] for tool in self.tools)
        tools = [
            {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]}
            for one in described
        ]
        return {"model": self.model, "messages": self.history} | given(tools=tools)

    def send(self, max_tokens, stop, force, schema, extra):
        fields = given(
            stop_sequences=stop,
            tool_choice={"type": "any"} if force is True else force and {"type": "tool", "name": force},
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
        )
        fields |= self.prompt_fields() | {"max_tokens": max_tokens, "extra_body": extra}
        if self.stream:
            with self.sdk.messages.stream(**fields) as stream:
                events = list(stream)
                message = stream.get_final_message()
            self.deltas = [event.text for event in events if event.type == "text"]
            [ending] = [event.to_dict() for event in events if event.type == "message_delta"]
        else:
            message = self.sdk.messages.create(**fields)
            ending = message.to_dict()
        tokens = {key: ending[key] for key in TOKEN_FIELDS if key in ending}
        self.remember({"role": "assistant", "content": message.content} | tokens)
        text, reasoning = (
            "".join(getattr(block, kind) for block in message.content if block.type == kind)
            for kind in ("text", "thinking")
        )
        calls = [(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"]
        assert message.stop_reason in (
            "max_tokens",
            *(["tool_use"] if calls else ["end_turn", "stop_sequence"]),
        )
        cut = message.stop_reason == "max_tokens"
        return self.answer(text, reasoning, calls, cut, ending, ending["episode"])

    def add_result(self, call_id, text):
        result = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": text}]}
        self.history.append({"role": "user", "content": [result]})


PROTOCOLS = (Chat, Responses, Messages)


class Script(ScriptedBackend):
    """A scripted backend that a module's tests can share: `play` gives it the next replies."""

    def __init__(self, tokenizer, **info):
        stops = tuple(tokenizer.stop_ids)
        info = {"eos_token_ids": stops, "vocab_size": tokenizer.vocab_size} | info
        super().__init__(lambda request, index: self.replies.pop(0), **info)
        self.tokenizer = tokenizer

    def play(self, *replies, chunk=1):
        """Each reply is a list of ids, or text in which special tokens count. Returns them as ids."""
        encode = self.tokenizer.encode
        ids = [encode(one, add_special_tokens=False) if isinstance(one, str) else one for one in replies]
        self.replies, self.chunk, self.requests = list(ids), chunk, []
        return ids

    @property
    def prompts(self):
        return [list(request.prompt_ids) for request in self.requests]


@contextmanager
def scripted_server(tokenizer, episodes=None, info=None, **settings):
    with serving(Script(tokenizer, **info or {}), tokenizer, episodes, **settings) as server:
        yield server
