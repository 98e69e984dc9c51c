"""A table reads back as the same tasks, whatever wrote it."""

import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xopen import xopen

from trueroll.collect.tasks import TaskFile
from trueroll.core import DataError

WORDS = [
    *["prompt", "answer", "question", "Total", "a", "né", "日本", "🙂", "7", "-3", "NaN", "null", "{}"],
    *["[2, 5]", '""', '"a"', "    ", "\n\n"],
    *"\"',;|\\# \u2028\t\n",
]


def read(path, encoding=None):
    tasks = TaskFile(path, encoding=encoding)
    return [(task.messages, task.row.get("answer"), task.row.get("note")) for task in tasks]


def read_text(tmp_path, text):
    (tmp_path / "tasks").write_text(text, newline="")
    return [(messages[0]["content"], answer) for messages, answer, _ in read(tmp_path / "tasks")]


def random_text(chance, words):
    while not (text := "".join(chance.choices(words, k=chance.randint(1, 6)))).strip():
        pass
    return text


def as_csv(chance, header, rows):
    delimiter, end = chance.choice(",;\t|"), chance.choice(["\n", "\r\n", "\r"])
    quote_all = chance.random() < 0.3

    def line(cells):
        text = io.StringIO()
        padded = any(cell != cell.strip() for cell in cells)  # Only quotes keep a cell's outer spaces.
        quoting = csv.QUOTE_ALL if quote_all or padded else csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerow(cells)
        return text.getvalue()

    table = [header, *rows]
    if chance.random() < 0.3:  # pandas' index.
        table = [["", *header], *([str(number), *row] for number, row in enumerate(rows))]
    blank = [""] * (len(table[0]) - 1)
    if chance.random() < 0.3:
        table = [[chance.choice(["My tasks", "Prompt"]), *blank], ["", *blank], *table]
    if chance.random() < 0.3:
        table.append(["Total", *blank[1:], "=SUM(C2:C9)"])
    return "".join(map(line, table)).replace("\n", end)


def as_plain_tsv(chance, header, rows):
    return "".join("\t".join(row) + "\n" for row in [header, *rows])


def as_json(chance, header, rows):
    objects = [dict(zip(header, row, strict=True)) for row in rows]
    options = {"ensure_ascii": chance.random() < 0.5}
    if chance.random() < 0.5:
        return json.dumps(objects, indent=chance.choice([None, 1]), **options)
    return "\n".join(json.dumps(row, **options) for row in objects)


@pytest.mark.parametrize("dialect", [as_csv, as_plain_tsv, as_json, "parquet"])
def test_a_table_in_any_dialect_reads_back_as_the_same_tasks(tmp_path, dialect):
    plain = dialect is as_plain_tsv  # It cannot hold a tab, a line end or spaces around a cell.
    words = [word for word in WORDS if word.strip()] if plain else WORDS
    for seed in range(400 if dialect is as_csv else 80):
        chance = random.Random(seed)
        names = [
            chance.choice(["prompt", "Question", "problem"]),
            chance.choice(["answer", "Solution"]),
            "note",
        ]
        expected, rows = [], []
        for number in range(chance.randint(1, 5)):
            prompt, answer, note = (random_text(chance, words) for _ in range(3))
            answer = chance.choice([answer.replace(",", ", "), "prompt", "04"]).strip()
            note = '5" nail' if plain and not number else f"{note}."
            messages = [{"role": "user", "content": prompt}]
            if chance.random() < 0.3:
                messages.insert(0, {"role": "system", "content": answer})
                prompt = chance.choice([json.dumps, repr])(messages)
            expected.append((messages, answer, note))
            rows.append([prompt, answer, note])
        order = chance.sample(range(3), 3)
        header, *rows = ([row[place] for place in order] for row in [names, *rows])
        path, named = tmp_path / "tasks", None
        if dialect == "parquet":
            pq.write_table(pa.Table.from_pylist([dict(zip(header, row, strict=True)) for row in rows]), path)
        else:
            encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
            named = None if encoding.startswith("utf-8") else encoding
            with xopen(path, "wb", 1, threads=0, format=chance.choice([None, "gz", "zst", "bz2"])) as file:
                file.write(dialect(chance, header, rows).encode(encoding))
        assert read(path, named) == expected, f"seed {seed}"


@pytest.mark.parametrize(
    ("text", "tasks"),
    [
        (",prompt,answer\n0,Say it,prompt\n1,b,2\n", [("Say it", "prompt"), ("b", "2")]),
        (",prompt\n0,prompt\n", [("prompt", None)]),
        ("question,answer\nSay it,prompt\n", [("Say it", "prompt")]),
        ("Question\nSaved today\n\nprompt,answer\na,1\n", [("a", "1")]),
        ("Question\n\nprompt\na\n", [("a", None)]),
        ("Kind,prompt\nid,prompt,answer\n0,a,1\n", [("a", "1")]),
        ('prompt\tanswer\n"Open\t1\nA 5" nail\t2\n', [('"Open', "1"), ('A 5" nail', "2")]),
        ("prompt,answer\n    x = ,1 \nSay: ,2\n", [("    x = ", "1"), ("Say: ", "2")]),
        ('prompt\tanswer\n"Hi" she said\t1\n"Bye"\t2\n', [('"Hi" she said', "1"), ('"Bye"', "2")]),
        ('prompt\tanswer\n"Say ""hi"""\t1\n', [('Say "hi"', "1")]),
        ('answer\tprompt\n1\t"def f():\n\treturn 1"\n', [("def f():\n\treturn 1", "1")]),
        ('prompt,answer\n"    x = 1\n    y = 2\n",3\n', [("    x = 1\n    y = 2\n", "3")]),
        ('answer, prompt\n 1 , " a, ""b"" "\n2,  c \n', [(' a, "b" ', "1"), ("c", "2")]),
        ("prompt,answer\nTotal,Gesamt\n", [("Total", "Gesamt")]),
    ],
)
def test_headers_quotes_and_spaces(tmp_path, text, tasks):
    assert read_text(tmp_path, text) == tasks


@pytest.mark.parametrize("total", [",Total,3", "TOTAL:,,3.00", "Grand total", ",Sum,=SUM(C2:C3)", "Total,,"])
def test_a_row_of_totals_is_no_task_and_is_reported(tmp_path, caplog, total):
    assert read_text(tmp_path, f"id,prompt,answer\n0,a,1\n1,b,2\n{total}\n") == [("a", "1"), ("b", "2")]
    assert "line 4: skipped a row of totals" in caplog.text


def test_a_total_in_the_prompts_column_is_skipped_only_if_it_adds_up(tmp_path):
    assert read_text(tmp_path, "prompt,answer\na,1\nb,2.5\nTotal,3.50\n") == [("a", "1"), ("b", "2.5")]
    for text in ("prompt,answer\nHouse,5\nSum,3\nTree,4\n", "prompt\nHouse\nTotal\n"):
        with pytest.raises(DataError, match="line 3: this may be a task or a row of totals"):
            read_text(tmp_path, text)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        'prompt,answer\n"Hi,1\nplain,2\nHe is 5",3\nlast,4\n',
        'prompt,answer\n"Hi,1\n\nHe is 5",3\n',
        'prompt,answer\n"Hi, Bob,1\nWell, well,2\nHe is 5",3\n',
        'prompt,answer\n"Add 7 to 93,100\nAdd 1 to 199,200\nHe is 5",3\n',
        'prompt, answer\n"Hi, 1\nplain, 2\nHe is 5", 3\n',
        'prompt,answer\nHi,"1\nplain,2\nHow tall?,5"\n',
        'id;prompt;answer\n0;"Hi;1\n1;plain;2\n2;He is 5";3\n',
        'prompt\tanswer\n"Open\t1\nb\t2\nSay 5"\t3\n',
        'prompt,answer\n"Hi,1\nplain,2\nHow tall?,5"\n',
        'prompt\n"Hi\nplain\nHe is 5"\nA 2" nail\n',
    ],
)
def test_stray_quotes_that_join_rows_are_refused_with_their_lines(tmp_path, text, end):
    with pytest.raises(DataError, match="quotes join lines 2 to 4 "):
        read_text(tmp_path, text.replace("\n", end))


def test_stray_quotes_that_do_not_pair_up_are_refused_with_their_lines(tmp_path):
    with pytest.raises(DataError, match="line 2: the quotes do not pair up by line 4"):
        read_text(tmp_path, 'prompt\n"Hi\nplain\nA 2" nail\n')


def test_lines_that_quotes_join_in_a_lone_column_are_named(tmp_path, caplog):
    """pandas saves one task of three lines as these very bytes, so they cannot be refused."""
    assert len(read_text(tmp_path, 'prompt\n"Hi\nplain\nHe is 5"\nlast\n')) == 2
    assert "quotes join lines 2 to 4 into one task" in caplog.text


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("columns", [["prompt"], ["prompt", "answer"], ["answer", "prompt"]])
def test_cells_of_several_lines_read_as_they_were_saved(tmp_path, delimiter, end, columns):
    prompts = [
        "Two\nlines",
        "Hello, Bob\nHow are you, Bob",
        "def f(a,b):\n    return g(a,b)",
        "def f():\n\treturn 1",
        "He has 1,000 apples.\nHow many are 2,000 more?",
        "Add these:\n1,2\n3,4\nReply in digits.",
        'She said "hi",then\nleft,sadly',
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", delimiter=delimiter, lineterminator=end)
    writer.writeheader()
    writer.writerows({"prompt": prompt, "answer": "x"} for prompt in prompts)
    assert [prompt for prompt, _ in read_text(tmp_path, text.getvalue())] == prompts


@pytest.mark.parametrize("header", ['"prompt","answer"\n', "prompt,answer\r\n"])
def test_a_cell_that_looks_like_rows_reads_if_its_quotes_are_shown_to_be_meant(tmp_path, caplog, header):
    assert read_text(tmp_path, f'{header}"1,2\n3,4",10') == [("1,2\n3,4", "10")]
    assert not caplog.text


def test_columns_that_only_look_wrong_are_read(tmp_path):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    row = {"prompt": "Hi", "messages": messages, "extra_info": '["a"] is the source'}
    (tmp_path / "tasks").write_text(json.dumps(row))
    tasks = TaskFile(tmp_path / "tasks")
    assert [task.row["extra_info"] for task in tasks] == [row["extra_info"]]
