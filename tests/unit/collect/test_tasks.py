import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.collecting import write_jsonl
from trueroll.collect.tasks import TaskFile
from trueroll.core import DataError

ROWS = [
    {"prompt": 'Say "né", then; stop\nnow', "answer": "né"},
    {"prompt": "2 + 2?\u2028Think.", "answer": "04"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter=",", header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(r.values() for r in ROWS)]
    )
    return text.getvalue()


def read(path, **options):
    return list(TaskFile(path, **options))


def read_bytes(tmp_path, data, name="tasks", **options):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read(tmp_path / name, **options)


SAVINGS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
FORMS = {
    "jsonl": JSONL,
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "csv": as_csv(),
    "semicolons": as_csv(";"),
    "tabs": as_csv("\t"),
    "letter case": as_csv(header=(" Prompt", "ANSWER ")),
    "title": "Prompt\n" + as_csv(),
    "excel": "sep=;\nMy tasks;\n;\n" + as_csv(";") + ";\n",
    "header twice": as_csv() + "prompt,answer\n",
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form, saving):
    tasks = read_bytes(tmp_path, SAVINGS[saving](FORMS[form]))
    assert [{"prompt": task.messages[0]["content"], "answer": task.row["answer"]} for task in tasks] == ROWS
    assert [task.index for task in tasks] == [0, 1]


@pytest.mark.parametrize(
    "header",
    ["id;prompt;price, EUR", "a,b,c\tprompt\tx", "P(a|b),prompt,a;b", 'id, "prompt" , x', "id | prompt | x"],
)
def test_marks_in_other_columns_names_do_not_change_the_delimiter(tmp_path, header):
    delimiter = header.partition("prompt")[2].strip('" ')[0]
    [task] = read_bytes(tmp_path, f"{header}\n1{delimiter}Hi{delimiter}2\n")
    assert task.messages[0]["content"] == "Hi"


def test_a_long_json_array_keeps_its_large_integers(tmp_path):
    rows = [{"prompt": "é" * (number * 37 % 3000 + 1), "answer": 10**30 + number} for number in range(200)]
    tasks = read_bytes(tmp_path, json.dumps(rows))
    assert [(task.messages[0]["content"], task.row["answer"]) for task in tasks] == [
        tuple(row.values()) for row in rows
    ]


def test_parquet_with_named_and_nested_columns(tmp_path):
    question = [{"role": "user", "content": "2 + 2?"}]
    pq.write_table(pa.Table.from_pylist([{"q": question, "grader": {"truth": "4"}}]), tmp_path / "t.parquet")
    [task] = read(tmp_path / "t.parquet", prompt_column="q", answer_column="grader.truth")
    assert (task.messages, task.row["answer"]) == (question, "4")


def test_parquet_does_not_add_other_tools_keys_to_a_schema(tmp_path):
    tools = [{"name": name, "parameters": {"properties": {name: {"type": "string"}}}} for name in "ab"]
    pq.write_table(pa.Table.from_pylist([{"prompt": "Hi", "tools": tools}]), tmp_path / "t.parquet")
    [task] = read(tmp_path / "t.parquet")
    assert [tool["parameters"] for tool in task.request["tools"]] == [tool["parameters"] for tool in tools]


def test_another_encoding_is_named_and_never_guessed(tmp_path):
    data = "prompt\ncafé\n".encode("cp1252")
    with pytest.raises(DataError, match=r"line 2: the byte 0xE9 is not UTF-8.*--encoding"):
        read_bytes(tmp_path, data)
    assert read_bytes(tmp_path, data, encoding="cp1252")[0].messages[0]["content"] == "café"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("form", ["jsonl", "indented array", "tabs"])
def test_a_wide_encoding_is_refused_until_it_is_named(tmp_path, form, encoding):
    data = FORMS[form].encode(encoding)
    with pytest.raises(DataError, match=r"is not UTF-8.*--encoding"):
        read_bytes(tmp_path, data)
    assert read_bytes(tmp_path, data, encoding=encoding) == read_bytes(tmp_path, FORMS[form])


def gym(**request):
    return json.dumps({"responses_create_params": {"input": "Hi", **request}})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "holds no tasks"),
        ('{"prompt": "a"}\n\n{"prompt": "b"', "line 3: this is not valid JSON"),
        ('[{"prompt": "a"},\n{"prompt": "b"}', "line 2: this is not valid JSON"),
        ('\n[{"prompt": "a"},\n]', "line 3: .* remove the comma before the closing bracket"),
        ('{\n"prompt": "a"}\n{\n"prompt": "b"}', "line 3: .* give each row one line"),
        ('[{"prompt": "a"},\n\n7]', "entry 2: the row is 7"),
        (b'[{"prompt": "a"},\n{"prompt": "caf\xe9"}]', "line 2: the byte 0xE9 is not UTF-8"),
        ('{"prompt": "a"}\n7\n', "line 2: the row is 7"),
        ('{"text": "a"}', "only for text .--prompt-column"),
        ('{"prompt": 3}', "prompt is 3, not text"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"prompt": "a", "x": ' + "[" * 100_000, "nested too deeply"),
        ('{"prompt": "a", "y": ' + "[" * 500 + "]" * 500 + "}", "more than 100 levels"),
        ('{"messages": []}', "the prompt is empty"),
        (gym(input=[{"role": "user", "content": ""}]), "the prompt is empty"),
        ('{"messages": [{"role": "user", "text": "a"}]}', r"messages\[0\] has no `content`"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', r"messages\[0\].role is 'bot'"),
        ('{"prompt": "a", "images": ["a.png"]}', "Cannot read the image in the column 'images'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "is empty"),
        (gym(input=[{"role": "user", "content": [{"type": "input_image"}]}]), "is empty"),
        (gym(input=[{"role": "user", "content": [{"type": "input_file"}]}]), "'input_file', which is not"),
        (gym(input=[{"role": "user", "content": "a", "images": ["a.png"]}]), "'images', which is not"),
        (
            gym(
                input=[{"type": "function_call_output", "call_id": "c", "output": [{"type": "input_audio"}]}]
            ),
            "'input_audio', which is not",
        ),
        ('{"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]}', "images"),
        ("prompt,video\nWhat is it?,a.mp4\n", "'video', and only text and images"),
        (gym(tool_choice={"type": "function", "name": "absent"}), "tool_choice is 'absent'"),
        (gym(text={"format": {"type": "json_schema"}}), "has no schema"),
        (gym(max_tool_calls=2), "use --max-turns"),
        (gym(temperature=-1), "temperature is -1"),
        (gym(previous_response_id="r"), "previous_response_id is not supported"),
        (gym(metadata={"extra_body": '{"logits_processors": ["a:B"]}'}), "cannot name code"),
        (gym(metadata={"extra_body": '{"top_k": "5"}'}), "top_k: Input should be a valid integer"),
        (gym(tools=[{"type": "web_search"}]), "'web_search'"),
        (
            '{"prompt": "a", "_ng_task_index": 0}\n{"prompt": "b", "_ng_task_index": 0}',
            "both have the index 0",
        ),
        ("text,answer\na,b\n", "--prompt-column"),
        ("prompt,answer\nAdd 1, 2,3\n", "line 2: the row has 3 cells and the header has 2"),
        ("prompt,answer\na,b\nc\n", "line 3: the row has 1 cells"),
        ('prompt,answer\n"a,b\n', "line 2: the quotes do not pair up"),
        ("prompt,Prompt\na,b\n", "two columns are named"),
        ("prompt;answer\nHalf of 7?;3,5\n", "may be a decimal mark"),
        ("prompt;answer\nTwice 617?;1.234\n", "may be a decimal mark"),
        (
            "".join(f'{{"prompt": "a", "secret": {secret}, "_ng_task_index": 0}}\n' for secret in (1, 2)),
            "both have the index 0",
        ),
        ("PK\x03\x04", "spreadsheet"),
        ("PAR1 cut", "as Parquet"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_task_is_refused_with_its_place_and_cause(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        read_bytes(tmp_path, data)


def test_a_null_is_an_absent_key(tmp_path):
    nulls = dict.fromkeys(
        ["temperature", "top_p", "top_logprobs", "metadata", "tools", "tool_choice", "text"]
    )
    assert read_bytes(tmp_path, gym(**nulls)) == read_bytes(tmp_path, gym())


def test_a_token_limit_that_pandas_made_a_float_is_whole(tmp_path):
    [task] = read_bytes(tmp_path, gym(max_output_tokens=20.0))
    assert repr(task.request["max_output_tokens"]) == "20"


def test_rollouts_without_an_index_are_two_tasks_if_their_answers_differ(tmp_path):
    rows = [json.loads(gym()) | {"response": {}, "answer": answer} for answer in "aab"]
    assert [task.row["answer"] for task in read(write_jsonl(tmp_path / "old.jsonl", rows))] == ["a", "b"]


def test_the_limit_counts_tasks_and_not_their_rollouts(tmp_path):
    rows = [json.loads(gym(input=f"q{i // 3}")) | {"response": {}, "reward": i} for i in range(12)]
    tasks = read(write_jsonl(tmp_path / "old.jsonl", rows), limit=2)
    assert [task.row for task in tasks] == [{"responses_create_params": {"input": f"q{i}"}} for i in (0, 1)]


@pytest.mark.parametrize("result", [{}, {"response": {}}])
def test_repeats_to_which_gym_added_seeds_are_one_task(tmp_path, result):
    seeded = (gym(metadata={"extra_body": json.dumps({"top_k": 5, "seed": seed})}) for seed in range(3))
    rows = [json.loads(row) | result | {"_ng_task_index": 4} for row in seeded]
    assert [task.index for task in read(write_jsonl(tmp_path / "gym.jsonl", rows))] == [4]


def test_every_gym_file_of_tasks_or_rollouts_is_valid_input(shared_data):
    paths = [path for path in (shared_data / "nemo-gym").glob("*.jsonl") if "requests" not in path.name]
    readable = [path for path in paths if "failures" not in path.name]  # Those rows hold no task.
    assert len(readable) >= 14
    for path in readable:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        tasks = read(path)
        assert all(task.messages and "response" not in task.row for task in tasks)
        if "input" in path.name:
            assert [task.row.keys() for task in tasks] == [row.keys() for row in rows]
        else:
            assert len(tasks) == len({json.dumps(row["responses_create_params"]) for row in rows})
