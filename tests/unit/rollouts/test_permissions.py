"""Nothing that is written beside a record, or made from it, is wider than the record."""

import os
import stat

import pytest

from tests.support.collecting import write_jsonl
from tests.support.rows import gym_row
from tests.support.turns import turn_after
from trueroll.rollouts import Recorder
from trueroll.rollouts.score import Score


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    assert os.umask(earlier) == 0o022


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def record_everything(recorder):
    """Leaves an open episode in the store, and a late score for which the file must be written anew."""
    for episode in ("closed", "open"):
        recorder.add_turn(episode, turn_after(None, 0))
    recorder.finish("closed")
    recorder.update_score("closed", Score(1.0, {"log": "x" * 1000}))


@pytest.mark.parametrize("file_mode", [0o600, 0o640, 0o644])
def test_the_store_and_the_rewritten_file_follow_the_record(tmp_path, monkeypatch, file_mode):
    path = tmp_path / "r.jsonl"
    path.touch(file_mode)
    modes_while_written, fsync = [], os.fsync

    def watched(fd):
        modes_while_written.append(stat.S_IMODE(os.fstat(fd).st_mode))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", watched)
    with Recorder(path) as recorder:
        record_everything(recorder)
        assert {mode(file) for file in tmp_path.iterdir()} == {file_mode}
    assert mode(path) == file_mode
    assert {written & ~file_mode for written in modes_while_written} == {0}


def test_a_record_that_is_narrowed_later_takes_its_store_along(tmp_path):
    path = tmp_path / "r.jsonl"
    with Recorder(path) as recorder:
        recorder.add_turn("early", turn_after(None, 0))
        path.chmod(0o600)
        record_everything(recorder)
        assert {mode(file) for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file to any group.")
@pytest.mark.parametrize("may_join", [True, False])
def test_the_records_group_permissions_go_to_no_other_group(tmp_path, monkeypatch, may_join):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "r.jsonl").touch(0o640)
    os.chown(path, -1, 4242)
    if not may_join:
        monkeypatch.setattr(os, "chown", refuse)
    expected = (0o640, 4242) if may_join else (0o600, os.getegid())
    with Recorder(path) as recorder:
        record_everything(recorder)
        assert {(mode(entry), entry.stat().st_gid) for entry in tmp_path.glob("r.jsonl.store*")} == {expected}
    assert (mode(path), path.stat().st_gid) == expected


@pytest.mark.parametrize("command", ["export", "view"])
@pytest.mark.parametrize("file_mode", [0o600, 0o644])
def test_exports_and_pages_follow_the_record(tmp_path, trueroll, command, file_mode):
    path = write_jsonl(tmp_path / "r.jsonl", [gym_row(([1], [2], [-0.5]))])
    path.chmod(file_mode)
    assert trueroll(command, path, "--out", tmp_path / "out")[0] == 0
    assert mode(tmp_path / "out") == file_mode
