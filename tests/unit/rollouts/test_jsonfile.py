import gzip
import json
import math
import os

import pytest
from xopen import xopen

from trueroll.core import DataError
from trueroll.rollouts.jsonfile import json_rows, open_text

ROWS = [{"text": f"é{number}", "number": 10**30 + number} for number in range(300)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def rows_of(path):
    with open_text(path) as file:
        return [row for _, row in json_rows(file, json.loads)]


@pytest.mark.parametrize("compression", ["gz", "zst", "xz", "bz2"])
def test_a_compressed_file_reads_under_any_name_and_a_damaged_one_is_refused(tmp_path, compression):
    path = tmp_path / "rows.jsonl"
    with xopen(path, "w", format=compression, threads=0, encoding="utf-8-sig") as file:
        file.write(JSONL)
    assert rows_of(path) == ROWS
    data = path.read_bytes()
    for damaged in (data[: len(data) // 2], data[:12] + b"\xff" * 40 + data[52:]):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=r"Cannot read .*rows\.jsonl"):
            rows_of(path)


@pytest.mark.parametrize(
    "data",
    [JSONL.encode(), gzip.compress(JSONL[:3].encode()) + gzip.compress(JSONL[3:].encode()) + b"\0" * 9],
    ids=["unpacked by a browser", "joined and padded"],
)
def test_the_content_decides_and_not_the_suffix(tmp_path, data):
    (tmp_path / "rows.jsonl.gz").write_bytes(data)
    assert rows_of(tmp_path / "rows.jsonl.gz") == ROWS


def test_a_pipe_is_read(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(b'{"a": 1}\n'))
    os.close(writing)
    (tmp_path / "pipe").symlink_to(f"/dev/fd/{reading}")
    assert rows_of(tmp_path / "pipe") == [{"a": 1}]
    os.close(reading)


def test_an_array_may_hold_what_python_writes(tmp_path):
    (tmp_path / "rows.json").write_text('\n[{"a": -Infinity},\n\n{"a": "\\ud83d"}]')
    with open_text(tmp_path / "rows.json") as file:
        assert list(json_rows(file)) == [(1, {"a": -math.inf}), (2, {"a": "\ud83d"})]


def test_a_last_row_that_is_cut_inside_a_character_is_torn(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes('{"a": 1}\n{"a": "é'.encode()[:-1])
    whole, cut = rows_of(tmp_path / "rows.jsonl")
    assert (whole, cut.torn) == ({"a": 1}, True)
