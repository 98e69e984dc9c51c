import errno
import os
import shutil

import pytest

from tests.support.turns import turn_after
from trueroll.core import DataError
from trueroll.rollouts import Recorder, read_rollouts
from trueroll.rollouts.score import Score


def recorded(path):
    rollouts = read_rollouts(path, on_note=lambda note: None)
    return sorted((rollout.episode, turn.id) for rollout in rollouts for turn in rollout.turns)


def test_at_every_moment_of_a_kill_no_answered_turn_is_lost_or_doubled(tmp_path, monkeypatch):
    """The files are copied before, in the middle of and after every write, as a kill would leave them."""
    path, answered, moments, write = tmp_path / "live" / "r.jsonl", [], [], os.write

    def snapshot():
        moments.append(
            (shutil.copytree(path.parent, tmp_path / str(len(moments))) / path.name, set(answered))
        )

    def watched(fd, data):
        for part in (data[: len(data) // 2], data[len(data) // 2 : -1], data[-1:]):
            snapshot()
            write(fd, part)
        snapshot()
        return len(data)

    root = turn_after(None, 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", watched)
        with Recorder(path) as recorder:
            for episode, turn in [("a", root), ("../b", root), *(("a", turn_after(root, n)) for n in (1, 2))]:
                recorder.add_turn(episode, turn)
                answered.append((episode, turn.id))
            recorder.set_score("a", Score(0.5, {"note": "n"}))
            rows = recorder.finish("a")
    assert [(row["reward"], row["note"]) for row in rows] == [(0.5, "n")] * 2
    assert (recorded(path), os.listdir(path.parent)) == (sorted(answered), ["r.jsonl"])
    assert len(moments) > 30
    for left, before in moments:
        found = recorded(left)
        assert before <= set(found)
        assert len(found) == len(set(found))
        Recorder(left).close()
        assert (recorded(left), os.listdir(left.parent)) == (found, ["r.jsonl"])


def test_a_full_disk_keeps_the_episode_open(tmp_path, monkeypatch):
    write = os.write

    def full(fd, data):
        if bytes(data).startswith(b'{"responses_create_params"'):
            write(fd, data[:40])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, data)

    with Recorder(path := tmp_path / "r.jsonl") as recorder:
        for episode in "ab":
            recorder.add_turn(episode, turn_after(None, 0))
        with monkeypatch.context() as patch, pytest.raises(DataError, match="No space left"):
            patch.setattr(os, "write", full)
            recorder.finish("a")
        recorder.finish("b")
        assert recorded(path) == [("a", 0), ("b", 0)]


def test_another_file_and_a_second_writer_are_refused(tmp_path):
    (path := tmp_path / "r.jsonl").write_text('{"prompt": "a"}')
    with pytest.raises(DataError, match="holds no rollouts"):
        Recorder(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ('{"prompt": "a"}', ["r.jsonl"])
    with Recorder(tmp_path / "new.jsonl"), pytest.raises(DataError, match="Another process"):
        Recorder(tmp_path / "new.jsonl")


@pytest.mark.parametrize("recording", [False, True])
def test_a_torn_row_is_lost_only_where_no_journal_could_hold_it(tmp_path, recording):
    path = tmp_path / "r.jsonl"
    with Recorder(path) as recorder:
        for episode in "ab":
            recorder.add_turn(episode, turn_after(None, 0))
    path.write_bytes(path.read_bytes()[:-20])
    if recording:
        (tmp_path / "r.jsonl.open").mkdir()
    notes, lost = [], []
    assert len(list(read_rollouts(path, on_note=notes.append, on_cut_short=lost.append))) == 1
    assert (len(notes), len(lost)) == ((1, 0) if recording else (0, 1))
