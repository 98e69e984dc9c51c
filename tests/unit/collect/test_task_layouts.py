"""Rows in the layouts of published data sets, through the command."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.collecting import call, speaking, tokenizer, write_jsonl
from trueroll.chat import call_grammar
from trueroll.collect.tasks import TaskFile
from trueroll.core import DataError, Grammar
from trueroll.core.items import to_items

QUESTION = "Ann has 6 boxes of 3 pens. How many pens?"
USER = {"role": "user", "content": QUESTION}
WORKED = "She has 6 * 3 = <<6*3=18>>18 pens.\n#### 18"
BOXED = r"Each of the $6$ boxes holds $3$, so there are $\boxed{18}$ pens in the 6 boxes."
RULE = {"style": "rule", "ground_truth": "18"}
VERL = {"data_source": "pens", "prompt": [USER], "ability": "math", "reward_model": RULE}
# A row, and the columns of its prompt and its answer.
LAYOUTS = {
    "GSM8K": ({"question": QUESTION, "answer": WORKED}, "question", "answer"),
    "MATH": (
        {"problem": QUESTION, "level": "Level 1", "type": "Algebra", "solution": BOXED},
        "problem",
        "solution",
    ),
    "MATH-500": ({"problem": QUESTION, "solution": BOXED, "answer": "18", "level": 1}, "problem", "answer"),
    "DAPO": (VERL | {"extra_info": {"index": "9a9b"}}, "prompt", "reward_model.ground_truth"),
    "DAPO, processed": (
        VERL | {"prompt": QUESTION, "solution": "18", "source_prompt": [USER]},
        "prompt",
        "reward_model.ground_truth",
    ),
    "verl": (
        VERL | {"extra_info": {"split": "train", "index": 0, "answer": WORKED, "question": QUESTION}},
        "prompt",
        "reward_model.ground_truth",
    ),
    "verl, with its source's columns": (VERL | {"question": QUESTION, "answer": WORKED}, "prompt", "answer"),
    "TRL": ({"prompt": [{"content": QUESTION, "role": "user"}], "solution": "$18$"}, "prompt", "solution"),
    "TRL, messages": ({"messages": [USER], "ground_truth": "18"}, "messages", "ground_truth"),
}


def as_text(row, spell=json.dumps):
    return {name: spell(value) if isinstance(value, list | dict) else value for name, value in row.items()}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)


FORMATS = {
    "jsonl": write_jsonl,
    "parquet": write_parquet,
    "jsonl of text": lambda path, rows: write_jsonl(path, [*map(as_text, rows)]),
    "parquet of text": lambda path, rows: write_parquet(path, [*map(as_text, rows)]),
    "csv": lambda path, rows: write_csv(path, [*map(as_text, rows)]),
    "pandas' csv": lambda path, rows: write_csv(path, [as_text(row, repr) for row in rows]),
}


def read(tmp_path, *rows, write=write_jsonl, **options):
    write(tmp_path / "tasks", rows)
    return list(TaskFile(tmp_path / "tasks", **options))


def prompt_ids(row):
    return [item["prompt_token_ids"] for item in row["response"]["output"] if "prompt_token_ids" in item]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_runs_and_is_scored_with_no_flag(collect, tmp_path, layout):
    row, prompt, answer = LAYOUTS[layout]
    write_parquet(tmp_path / "train.parquet", [row])
    replies = ["The answer is 18.", "The answer is 6."]
    ran = collect(tmp_path / "train.parquet", speaking(lambda _, index: replies[index]), "-n", 2)
    assert [row["reward"] for row in ran.rows] == [1, 0]
    assert prompt_ids(ran.rows[0]) == [tokenizer().render([USER])]
    assert f"prompts from {prompt!r}, answers from {answer!r}." in ran.err
    assert ran.rows[0].items() >= {name: row[name] for name in row if name != prompt}.items()


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("layout", ["verl", "TRL", "TRL, messages"])
def test_cells_that_hold_json_are_decoded_in_every_format(tmp_path, layout, form):
    row = LAYOUTS[layout][0] | {"tools": [{"name": "f", "description": "d"}]}
    [task] = read(tmp_path, row, write=FORMATS[form])
    assert (task.messages, task.text_prompt) == ([USER], False)
    assert task.row == read(tmp_path, row)[0].row


def test_a_list_with_one_text_for_each_object_is_decoded(tmp_path):
    [task] = read(tmp_path, {"prompt": [json.dumps(USER)], "tools": ['{"name": "f"}']}, write=write_parquet)
    assert (task.messages, task.request["tools"][0]["name"]) == ([USER], "f")


@pytest.mark.parametrize("text", ['[{"id": 1}]', '{"role": "admin"}', "[1, 2]", '["a", "b"]', "[INST] Hi"])
def test_other_json_stays_text(tmp_path, text):
    [task] = read(tmp_path, {"prompt": text, "answer": text, "data": text})
    assert (task.messages[0]["content"], task.row["answer"], task.row["data"]) == (text, text, text)
    assert task.text_prompt


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_a_message_list_that_was_cut_is_not_shown_to_the_model(tmp_path, column):
    with pytest.raises(DataError, match=f"{column!r} does not hold valid JSON"):
        read(tmp_path, {column: json.dumps([USER])[:-3]})


@pytest.mark.parametrize(
    ("row", "flag", "column"),
    [
        ({"question": QUESTION, "problem": "pens"}, "prompt", "question"),
        ({"messages": [{"role": "user", "content": "Hi"}], "prompt": QUESTION}, "prompt", "prompt"),
        (
            {"problem": QUESTION, "messages": [USER, {"role": "assistant", "content": BOXED}]},
            "prompt",
            "problem",
        ),
        ({"question": QUESTION, "choices": ["9", "18"]}, "prompt", "question"),
        (VERL | {"answer": "17"}, "answer", "reward_model.ground_truth"),
        ({"prompt": QUESTION, "final_answer": "17", "ground_truth": "18"}, "answer", "ground_truth"),
    ],
)
def test_where_two_columns_could_be_meant_a_flag_decides(collect, row, flag, column):
    backend, flag = speaking(lambda *_: "18"), f"--{flag}-column"
    row = row if flag == "--answer-column" else row | {"answer": "18"}
    refused = collect([row], backend)
    assert refused.code == 2 and f"{flag} {column}" in refused.err.replace("'", "")
    [rollout] = collect([row], backend, flag, column).rows
    assert (prompt_ids(rollout), rollout["reward"]) == ([tokenizer().render([USER])], 1)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_a_solution_does_not_stand_in_for_an_empty_answer(tmp_path, form):
    rows = [{"problem": QUESTION, "solution": "A proof.", "answer": answer} for answer in (None, "18")]
    assert [task.row.get("answer") for task in read(tmp_path, *rows, write=FORMATS[form])] == [None, "18"]


def test_what_is_no_answer(tmp_path):
    gym = {"responses_create_params": {"input": "Hi"}, "question": "Hi", "ground_truth": "18"}
    judged = VERL | {"reward_model": {"style": "model", "ground_truth": "A fine reply."}}
    tasks = read(tmp_path, gym, judged) + read(tmp_path, LAYOUTS["MATH-500"][0], answer_column="none")
    assert ["answer" in task.row for task in tasks] == [False] * 3


BEGUN = {"role": "assistant", "content": "Step by step:"}


@pytest.mark.parametrize("template", [None, "qwen3", "llama3_1"])
def test_a_last_assistant_message_is_continued(collect, template):
    backend = speaking(lambda *_: " 18")
    ran = collect([{"prompt": [USER, BEGUN], "answer": "18"}], backend, template=template)
    [ids] = prompt_ids(ran.rows[0])
    assert ids == tokenizer(template).render([USER, BEGUN], continue_final_message=True)
    assert tokenizer().decode(ids).endswith("Step by step:") and ran.rows[0]["reward"] == 1
    assert "a last assistant message is continued (1)" in ran.err
    [again] = collect(ran.path, backend, template=template, out="again.jsonl").rows
    assert prompt_ids(again) == [ids]


ENVIRONMENT = """
from trueroll.collect import Environment

class Pens(Environment):
    tools = [{"name": "count"}]

    def count(self):
        return "18"
"""


def test_a_continued_turn_is_extended_by_the_next(collect, tmp_path):
    (tmp_path / "pens.py").write_text(ENVIRONMENT)
    backend = speaking(
        lambda text, _: f" I count.\n{call('count', '{}')}" if text.endswith(":") else "18", chat_only=True
    )
    ran = collect(
        [{"prompt": [USER, BEGUN]}], backend, "--env", tmp_path / "pens.py:Pens", template="qwen2_5"
    )
    [row] = ran.rows
    assert tokenizer().decode(prompt_ids(row)[1]).count("<|im_start|>assistant") == 2
    assert [message["role"] for message in backend.requests[1].conversation["messages"]] == [
        "user",
        "assistant",
        "tool",
    ]
    assert backend.requests[0].conversation["add_generation_prompt"] is False


CALL = {"id": "c1", "type": "function", "function": {"name": "count", "arguments": {}}}
HISTORY = [
    {"role": "user", "name": "ann", "content": ["Count", {"type": "text", "text": "them."}]},
    {"role": "assistant", "name": "bot", "thinking": "I need the tool.", "tool_calls": [CALL]},
    {"role": "tool", "name": "count", "tool_call_id": "c1", "content": "18"},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Done."}, {"text": "18 pens"}],
    },
    {"role": "user", "content": "Sure?"},
]


def test_the_template_sees_the_messages_that_the_chat_route_shows_it(tmp_path):
    words = type(tokenizer()).load(tokenizer().name, "{{ messages | tojson }}")
    [task] = read(tmp_path, {"messages": HISTORY})
    shown = words.conversation(task.messages).text()
    assert shown == words.conversation(HISTORY).text()
    assert '"name": "ann"' in shown and '"thinking": "I need the tool."' in shown


def test_two_assistant_messages_are_not_silently_joined(tmp_path):
    with pytest.raises(DataError, match=r"messages\[1\] and the next are both the assistant's"):
        read(tmp_path, {"messages": [USER, BEGUN, BEGUN]})


def test_trls_chat_template_kwargs_reach_the_template(collect):
    kwargs = {"enable_thinking": False}
    ran = collect(
        [{"prompt": [USER], "chat_template_kwargs": kwargs}], speaking(lambda *_: "18"), template="qwen3"
    )
    words = tokenizer("qwen3")
    assert (
        prompt_ids(ran.rows[0])
        == [words.render([USER], chat_template_kwargs=kwargs)]
        != [words.render([USER])]
    )


COUNT = {"type": "function", "name": "count"}
AS_JSON = {"text": {"format": {"type": "json_object"}}}


def grammar_of(collect, **fields):
    backend = speaking(lambda text, _: "{}")
    request = {"input": [USER], "tools": [COUNT], **fields}
    collect([{"responses_create_params": request}], backend, template="qwen2_5")
    return backend.requests[0].params.grammar


def test_a_format_beside_tools_leaves_room_for_a_call(collect):
    schema = Grammar("json_schema", '{"type": "object"}')
    assert grammar_of(collect, **AS_JSON) == call_grammar(tokenizer("qwen2_5"), [COUNT], True, schema)


@pytest.mark.parametrize(
    ("fields", "parallel"),
    [
        ({"tool_choice": COUNT}, False),
        ({"tool_choice": "required", "parallel_tool_calls": False}, False),
        ({"tool_choice": "required", **AS_JSON}, True),
    ],
)
def test_a_named_function_is_called_once_and_required_calls_may_be_parallel(collect, fields, parallel):
    assert grammar_of(collect, **fields) == call_grammar(tokenizer("qwen2_5"), [COUNT], parallel)


def test_a_task_may_number_its_tool_calls(collect):
    asked = {"role": "assistant", "tool_calls": [{"id": 7, "function": {"name": "count", "arguments": "{}"}}]}
    messages = [USER, asked, {"role": "tool", "tool_call_id": 7, "content": "18"}]
    ran = collect([{"messages": messages}], speaking(lambda *_: "18"), template="qwen2_5")
    items = ran.rows[0]["responses_create_params"]["input"]
    assert [item.get("call_id") for item in items] == [None, "7", "7"]


def test_an_assistants_parts_are_joined_by_nothing_in_a_task_and_in_a_record(collect):
    said = {"role": "assistant", "content": [{"type": "text", "text": text} for text in "ab"]}
    backend = speaking(lambda *_: "18")
    collect([{"messages": [USER, said, USER]}], backend)
    joined = {"role": "assistant", "content": "ab"}
    assert list(backend.requests[0].prompt_ids) == tokenizer().render([USER, joined, USER])
    assert to_items([said])[0]["content"][0]["text"] == "ab"
