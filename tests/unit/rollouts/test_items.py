import json

from trueroll.core.items import TOKEN_FIELDS, to_chat_tools, to_items, to_messages, with_ids

CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x":1.50'}}
MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": '{"y" :2}'},
    {"role": "assistant", "content": ""},
]


def test_messages_survive_the_round_trip():
    assert to_messages(with_ids(to_items(MESSAGES), "x")) == MESSAGES


def test_instructions_take_in_the_leading_system_messages():
    assert to_messages(to_items(MESSAGES), "Hi.")[:2] == [
        {"role": "system", "content": "Hi.\n\nBe brief."},
        MESSAGES[1],
    ]


def test_a_gym_rollout_converts_to_the_chat_request_that_gym_sent(shared_data):
    def lines(name):
        return map(json.loads, (shared_data / "nemo-gym" / name).read_bytes().splitlines())

    row = next(lines("captured-rollouts.jsonl"))
    chats = [line for line in lines("captured-requests.jsonl") if line["path"].endswith("completions")]
    sent = [line["body"] for line in chats if line["case"] == "plain"][1]
    request = row["responses_create_params"]
    keys = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", *TOKEN_FIELDS)
    assert to_messages(request["input"] + row["response"]["output"][:-1]) == [
        {key: message[key] for key in keys if key in message} for message in sent["messages"]
    ]
    assert json.dumps(to_chat_tools(request["tools"])[0]["function"]) == json.dumps(
        sent["tools"][0]["function"]
    )
