"""A record through kills, late rewards, a full disk, and people who remove or move its files."""

import errno
import fcntl
import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.collecting import read_jsonl
from tests.support.turns import turn_after
from trueroll.core import DataError
from trueroll.rollouts import Recorder, database, jsonfile, read_rollouts
from trueroll.rollouts.score import Score

ROOT = turn_after(None, 0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live" / "r.jsonl"


@pytest.fixture(params=["r.jsonl", "r.db"])
def record(request, tmp_path):
    return tmp_path / "live" / request.param


def recorded(path):
    return sorted((rollout.episode, turn.id) for rollout in read_rollouts(path) for turn in rollout.turns)


def rewards(path):
    """As a program sees them that knows only JSON."""
    return [(row["trueroll"]["episode"], row["reward"]) for row in read_jsonl(path)]


def write_episode(recorder, name, reward=None):
    recorder.add_turn(name, ROOT)
    recorder.update_score(name, Score(reward))
    recorder.finish(name)


def as_a_kill_leaves_it(path, name="killed"):
    return shutil.copytree(path.parent, path.parent.with_name(name)) / path.name


@pytest.mark.parametrize("is_local", [True, False], ids=["local disk", "NFS"])
def test_at_every_moment_of_a_kill_no_answered_turn_is_lost_or_doubled(path, monkeypatch, is_local):
    """The files are copied before, in the middle of and after every write to the JSONL file."""
    answered, moments, write, pwrite = [], [], os.write, os.pwrite
    monkeypatch.setattr(database, "is_on_local_disk", lambda _: is_local)

    def snapshot():
        moments.append((as_a_kill_leaves_it(path, str(len(moments))), set(answered)))

    def watched_write(fd, data):
        for part in (data[: len(data) // 2], data[len(data) // 2 : -1], data[-1:]):
            snapshot()
            write(fd, part)
        snapshot()
        return len(data)

    def watched_pwrite(fd, data, offset):
        snapshot()
        return pwrite(fd, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", watched_write)
        patch.setattr(os, "pwrite", watched_pwrite)
        with Recorder(path) as recorder:
            for episode, turn in [("a", ROOT), ("../b", ROOT), ("a", turn_after(ROOT, 1))]:
                recorder.add_turn(episode, turn)
                answered.append((episode, turn.id))
                snapshot()
            recorder.finish("a")
            recorder.update_score("a", Score(0.5, {"long": "n" * 1000}))
            assert path.with_name("r.jsonl.store-wal").exists() == is_local
    assert (recorded(path), os.listdir(path.parent)) == (sorted(answered), ["r.jsonl"])
    assert len(moments) > 20
    for left, before in moments:
        found, seen = recorded(left), {rollout.episode: rollout.reward for rollout in read_rollouts(left)}
        assert found == sorted(before)
        Recorder(left).close()
        assert (recorded(left), os.listdir(left.parent)) == (found, ["r.jsonl"])
        assert dict(rewards(left)) == seen


def test_a_restart_writes_nothing_and_keeps_what_a_follower_has_read(path):
    with Recorder(path) as recorder:
        write_episode(recorder, "closed", 1.0)
        recorder.add_turn("open", ROOT)
        killed = as_a_kill_leaves_it(path)
    before = killed.read_bytes()
    with Recorder(killed):
        assert killed.read_bytes() == before
    assert killed.read_bytes().startswith(before)
    assert [(row.episode, row.interrupted) for row in read_rollouts(killed)] == [
        ("closed", False),
        ("open", True),
    ]


def test_a_late_reward_is_in_the_file_on_return_and_the_file_stays_the_same_one(path, tmp_path):
    with Recorder(path) as recorder, path.open("rb") as follower:
        (link := tmp_path / "link.jsonl").symlink_to(path)
        write_episode(recorder, "a")
        size = len(follower.read())
        longest = -1.2345678901234567e-300
        recorder.update_score("a", Score(longest, {"judge": "j"}, "g", {0: longest}))
        [row] = read_jsonl(path)
        assert (row["reward"], row["judge"], row["trueroll"]["group"]) == (longest, "j", "g")
        assert (row["trueroll"]["turns"][0]["reward"], "mask_sample" in row) == (longest, False)
        assert ([rollout.reward for rollout in read_rollouts(link)], path.stat().st_size) == ([longest], size)
        recorder.add_turn("b", ROOT)
        recorder.close()
        assert json.loads(follower.read())["trueroll"]["episode"] == "b"


def test_a_late_extra_that_does_not_fit_waits_for_the_stop_and_its_reward_does_not(path, tmp_path):
    with Recorder(path) as recorder:
        (link := tmp_path / "link.jsonl").symlink_to(path)
        write_episode(recorder, "a", 0.0)
        recorder.update_score("a", Score(1.0, {"log": "x" * 5000}))
        recorder.update_score("a", Score(2.0))
        assert (rewards(path), "log" in read_jsonl(path)[0]) == ([("a", 2.0)], False)
        assert [(rollout.reward, len(rollout.row["log"])) for rollout in read_rollouts(link)] == [(2.0, 5000)]
    assert [(row["reward"], len(row["log"])) for row in read_jsonl(path)] == [(2.0, 5000)]


def test_a_late_reward_reaches_a_file_that_another_program_has_saved(path):
    with Recorder(path) as recorder:
        for name in "ab":
            write_episode(recorder, name, 0.0)
    path.write_text("".join(json.dumps(row, sort_keys=False) + "\n" for row in read_jsonl(path)))
    with Recorder(path) as recorder:
        write_episode(recorder, "c", 0.0)
        for name in "abc":
            recorder.update_score(name, Score(1 / 3))
        assert rewards(path) == [(name, 1 / 3) for name in "abc"]


def test_a_full_disk_leaves_the_episode_in_the_store_until_there_is_room(path, monkeypatch):
    write = os.write

    def full(fd, data):
        write(fd, data[:40])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Recorder(path) as recorder:
        recorder.add_turn("a", ROOT)
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", full)
            with pytest.raises(DataError, match="No space left"):
                recorder.finish("a")
            assert "No space left" in recorder.failure()
        write_episode(recorder, "b")
        assert recorded(path) == [("a", 0), ("b", 0)]
        assert (recorder.failure(), rewards(path)) == (None, [("b", None), ("a", None)])


def test_a_row_that_readers_could_not_read_is_refused_by_name_and_stays_in_the_store(
    path, monkeypatch, trueroll
):
    monkeypatch.setattr(jsonfile, "MAX_ROW_CHARS", 5000)
    recorder, turn = Recorder(path), None
    for number in range(9):
        recorder.add_turn("long", turn := turn_after(turn, number))
    with pytest.raises(DataError, match="The episode 'long' makes a row of over 5000"):
        recorder.finish("long")
    write_episode(recorder, "short", 1.0)
    assert (recorder.failure(), rewards(path)) == (None, [("short", 1.0)])
    with pytest.raises(DataError, match="The episode 'long'"):
        recorder.close()
    assert len(recorded(path)) == 10
    assert "Export it to Parquet" in trueroll("export", path, "--out", path.with_name("out.jsonl"))[2]


def test_a_reader_goes_on_after_a_line_that_is_too_long(path, monkeypatch):
    with Recorder(path) as recorder:
        write_episode(recorder, "a")
    path.write_bytes(b'{"x": "' + b"x" * 20_000 + b'"}\n' + path.read_bytes())
    monkeypatch.setattr(jsonfile, "MAX_ROW_CHARS", 5000)
    errors = []
    rollouts = list(read_rollouts(path, on_error=lambda line, _: errors.append(line)))
    assert (errors, [(rollout.line, rollout.episode) for rollout in rollouts]) == ([1], [(2, "a")])


@pytest.mark.parametrize("removed", ["the record", "its folder"])
@pytest.mark.parametrize("then", ["an episode", "a health check", "the stop"])
def test_a_record_that_is_removed_is_written_again(record, caplog, removed, then):
    with Recorder(record) as recorder:
        write_episode(recorder, "earlier run")
    with Recorder(record) as recorder:
        write_episode(recorder, "closed")
        recorder.add_turn("open", ROOT)
        record.unlink() if removed == "the record" else shutil.rmtree(record.parent)
        expected = [("closed", 0), ("earlier run", 0), ("open", 0)]
        if then == "an episode":
            write_episode(recorder, "then")
            expected.append(("then", 0))
        elif then == "a health check":
            assert recorder.failure() is None
        if then != "the stop":
            assert recorded(as_a_kill_leaves_it(record)) == expected
    assert (recorded(record), os.listdir(record.parent)) == (expected, [record.name])
    assert "was removed" in caplog.text


def test_a_record_that_is_moved_is_a_failure_until_it_is_back(record):
    with Recorder(record) as recorder:
        recorder.add_turn("a", ROOT)
        moved = record.rename(record.with_name("moved"))
        with pytest.raises(DataError, match="was moved"):
            recorder.finish("a")
        assert "was moved" in recorder.failure()
        moved.rename(record)
        assert recorder.failure() is None
    assert recorded(record) == [("a", 0)]


def test_a_record_that_is_replaced_makes_the_stop_fail_and_name_what_holds_the_episodes(record):
    recorder = Recorder(record)
    write_episode(recorder, "a")
    (other := record.with_name("other")).write_text("Someone else's.")
    other.replace(record)
    with pytest.raises(DataError, match="moved or replaced") as refusal:
        recorder.close()
    [kept] = set(record.parent.iterdir()) - {record}
    assert (str(kept) in str(refusal.value), recorded(kept)) == (True, [("a", 0)])
    assert record.read_text() == "Someone else's."


@pytest.mark.parametrize("other_rows", [0, 1000])
def test_a_file_that_lost_rows_after_a_kill_is_refused_with_the_way_out(path, other_rows):
    with Recorder(path) as recorder:
        write_episode(recorder, "a", 1.0)
        killed = as_a_kill_leaves_it(path)
    killed.write_text('{"response": {}}\n' * other_rows)
    with pytest.raises(DataError, match=r"trueroll export .*r\.jsonl\.store"):
        Recorder(killed)
    assert recorded(killed.with_name("r.jsonl.store")) == [("a", 0)]


def test_another_file_and_a_second_writer_are_refused(record, tmp_path):
    record.parent.mkdir()
    record.write_text('{"prompt": "a"}')
    with pytest.raises(DataError, match="holds no rollouts"):
        Recorder(record)
    assert (record.read_text(), os.listdir(record.parent)) == ('{"prompt": "a"}', [record.name])
    record.unlink()
    (link := tmp_path / record.name).symlink_to(record)
    with Recorder(record) as recorder:
        for name in (record, link):
            with pytest.raises(DataError, match="Another process"):
                Recorder(name)
        write_episode(recorder, "a")
    assert recorded(record) == [("a", 0)]


def test_a_database_of_another_program_is_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE theirs (x)")
    before = path.read_bytes()
    for use in (Recorder, recorded):
        with pytest.raises(DataError, match="holds no rollouts"):
            use(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, [path.name])


def test_a_file_system_without_locks_is_refused_with_the_way_out(record, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(DataError, match="to a local disk"):
        Recorder(record)


def test_a_torn_row_is_lost_only_where_no_store_could_hold_it(path):
    with Recorder(path) as recorder:
        for episode in "ab":
            write_episode(recorder, episode)
        killed = as_a_kill_leaves_it(path)
    for file, expected in ((path, (1, 1)), (killed, (2, 0))):
        file.write_bytes(file.read_bytes()[:-20])
        lost = []
        assert (len(list(read_rollouts(file, on_cut_short=lost.append))), len(lost)) == expected


def test_an_error_is_no_clean_stop_and_leaves_a_store_only_if_it_holds_episodes(path):
    with pytest.raises(KeyboardInterrupt), Recorder(path):
        raise KeyboardInterrupt
    assert os.listdir(path.parent) == [path.name]
    with pytest.raises(KeyboardInterrupt), Recorder(path) as recorder:
        recorder.add_turn("a", ROOT)
        raise KeyboardInterrupt
    assert (rewards(path), recorded(path)) == ([], [("a", 0)])
    with Recorder(path) as recorder:
        assert not recorder.standing("a").closed


@pytest.fixture
def with_log(monkeypatch):
    monkeypatch.setattr(database, "is_on_local_disk", lambda _: True)


def test_a_store_that_is_emptied_is_a_failure_and_so_is_the_stop(tmp_path):
    recorder = Recorder(path := tmp_path / "r.db")
    write_episode(recorder, "a")
    os.truncate(path, 0)
    assert "was emptied" in recorder.failure()
    for call in (lambda: recorder.add_turn("b", ROOT), recorder.close):
        with pytest.raises(DataError, match="was emptied"):
            call()


def test_a_new_server_does_not_delete_the_log_of_a_store_that_was_moved_after_a_kill(tmp_path, with_log):
    with Recorder(path := tmp_path / "live" / "r.db") as recorder:
        write_episode(recorder, "a")
        killed = as_a_kill_leaves_it(path)
    moved = killed.rename(killed.with_name("old.db"))
    with pytest.raises(DataError, match=r"still in r\.db-wal"):
        Recorder(killed)
    killed.with_name("r.db-wal").rename(killed.with_name("old.db-wal"))
    Recorder(killed).close()
    assert (recorded(moved), recorded(killed)) == ([("a", 0)], [])


def test_a_store_that_is_older_than_its_file_doubles_no_episode(path, tmp_path, with_log):
    with Recorder(path) as recorder:
        recorder.add_turn("a", ROOT)
        recorder.store.query("PRAGMA wal_checkpoint")
        recorder.finish("a")
        for name in ("r.jsonl", "r.jsonl.store"):
            shutil.copy(path.with_name(name), tmp_path)
    for use in (recorded, Recorder):
        with pytest.raises(DataError, match=r"without r\.jsonl\.store-wal"):
            use(tmp_path / "r.jsonl")


def test_a_server_says_that_its_store_came_without_its_log(tmp_path, caplog, with_log):
    with Recorder(path := tmp_path / "r.db") as recorder:
        write_episode(recorder, "a")
        copy = shutil.copy(path, tmp_path / "copy.db")
    Recorder(copy).close()
    assert "may lack its latest turns" in caplog.text


def test_a_refused_start_leaves_a_store_that_opens_once_the_cause_is_gone(path, with_log):
    with Recorder(path) as recorder:
        write_episode(recorder, "a")
        killed = as_a_kill_leaves_it(path)
    killed.write_bytes(b"")
    with pytest.raises(DataError, match="has lost rows"):
        Recorder(killed)
    shutil.copy(path, killed)
    Recorder(killed).close()
    assert recorded(killed) == [("a", 0)]


def test_a_store_is_whole_by_itself_after_a_stop_beside_a_reader(tmp_path, with_log):
    with Recorder(path := tmp_path / "r.db") as recorder:
        write_episode(recorder, "a")
        with closing(read_rollouts(path)) as reader:
            next(reader)
            recorder.close()
    assert recorded(shutil.copy(path, tmp_path / "copy.db")) == [("a", 0)]


def test_an_episode_that_is_rewarded_after_a_kill_is_not_interrupted(path):
    with Recorder(path) as recorder:
        recorder.add_turn("a", ROOT)
        killed = as_a_kill_leaves_it(path)
    with Recorder(killed) as recorder:
        recorder.update_score("a", Score(1.0))
    assert [(rollout.reward, rollout.interrupted) for rollout in read_rollouts(killed)] == [(1, False)]


def test_a_late_reward_keeps_the_mask_sample_that_the_client_sent(record):
    with Recorder(record) as recorder:
        recorder.add_turn("a", ROOT)
        recorder.update_score("a", Score(extra={"mask_sample": True}))
        recorder.finish("a")
        recorder.update_score("a", Score(1.0))
    [rollout] = read_rollouts(record)
    assert (rollout.row["reward"], rollout.row["mask_sample"], rollout.reward) == (1, True, None)


def test_an_episode_that_found_the_disk_full_is_written_after_the_rows_before_it_have_moved(
    path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Recorder(path) as recorder:
        for name in "ab":
            write_episode(recorder, name, 0.0)
    path.write_text("".join(json.dumps(row) + "\n" for row in read_jsonl(path)))  # No room for late rewards.
    with Recorder(path) as recorder:
        recorder.add_turn("c", ROOT)
        with monkeypatch.context() as patch, pytest.raises(DataError, match="No space left"):
            patch.setattr(os, "write", full)
            recorder.finish("c")
        recorder.update_score("a", Score(1 / 3))
        recorder.finish("c")
    assert rewards(path) == [("a", 1 / 3), ("b", 0), ("c", None)]
