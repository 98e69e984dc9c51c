"""Single-turn runs of the command: rows, the summary, refusals and resuming."""

import errno
import json
import os

import pytest

from tests.support.collecting import speaking, tokenizer, write_jsonl
from trueroll.collect import output
from trueroll.rollouts import RolloutWriter, read_rollouts

TASKS = [{"prompt": f"What is {number} + 0?", "answer": number, "topic": "sums"} for number in range(5)]


def says_index(**info):
    return speaking(lambda prompt, index: f"It is {index}", **info)


def test_a_task_is_one_request_and_a_row_holds_what_was_sampled(collect):
    backend = says_index()
    ran = collect(TASKS, backend, "-n", 4, "--top-k", 5, "--max-tokens", 9)
    assert ran.code == 0
    assert [(request.params.n, request.sample_index) for request in backend.requests] == [(4, 0)] * 5
    assert len({request.params.seed for request in backend.requests}) == 5
    rollouts = list(read_rollouts(ran.path))
    assert [(r.task_index, r.rollout_index, r.reward) for r in rollouts] == [
        (task, repeat, float(task == repeat)) for task in range(5) for repeat in range(4)
    ]
    [turn], request = rollouts[6].turns, backend.requests[1]
    assert list(turn.prompt_token_ids) == tokenizer().render([{"role": "user", "content": "What is 1 + 0?"}])
    assert turn.token_ids == [*tokenizer().encode("It is 2"), 2]
    assert turn.mask.tolist() == [[token, token + 1] for token in turn.token_ids]
    assert (turn.params.seed, turn.sample_index, turn.params.top_k) == (request.params.seed, 2, 5)
    assert (rollouts[6].text, rollouts[6].row["topic"]) == ("It is 2", "sums")
    lines = " ".join(ran.out.split())
    assert "mean reward 0.200 pass@1 0.200 pass@4 0.800 unmarked 20 of 20 replies" in lines
    assert "truncated 0.0% no variance 1 of 5 groups" in lines


def test_adjacent_run_seeds_share_no_request_seed(collect):
    backend = says_index()
    for seed in range(3):
        collect(TASKS, backend, out=f"{seed}.jsonl", seed=seed)
    assert len({request.params.seed for request in backend.requests}) == 15


def test_no_source_of_reward_is_unscored_and_no_filter_is_no_mask(collect):
    ran = collect([{"messages": [{"role": "user", "content": "Hi"}]}], says_index(), "--max-tokens", 2)
    [row] = ran.rows
    assert (row["reward"], row["mask_sample"], row["trueroll"]["scored"]) == (None, True, False)
    assert row["response"]["output"][-1]["sampling_mask"] is None
    assert row["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert "mean reward" not in ran.out
    assert "unscored" in ran.out


def test_flags_beat_a_gym_rows_settings_which_beat_the_defaults(collect):
    metadata = {"extra_body": '{"top_k": 7, "temperature": 0.1, "min_p": null}'}
    request = {"input": "Hi", "temperature": 0.5, "top_p": 0.9, "max_output_tokens": 30, "metadata": metadata}
    ran = collect([{"responses_create_params": request}], says_index(), "--top-p", 0.8)
    settings = {"max_tokens": 30, "temperature": 0.5, "top_k": 7, "top_p": 0.8}
    assert ran.rows[0]["trueroll"]["turns"][0]["settings"] == settings
    assert ran.rows[0]["responses_create_params"]["top_p"] == 0.8


def test_a_rollout_file_as_input_gives_the_same_rollouts(collect):
    first = collect(TASKS, says_index(), "-n", 3)
    again = collect(first.path, says_index(), "-n", 3, out="again.jsonl")
    assert [row | {"trueroll": None} for row in again.rows] == [
        row | {"trueroll": None} for row in first.rows
    ]


def test_every_gym_task_file_runs(collect, shared_data):
    for path in (shared_data / "nemo-gym").glob("*input.jsonl"):
        ran = collect(path, says_index(max_model_len=10**5), "--limit", 2, template="qwen2_5", out=path.name)
        assert (ran.code, [len(rollout.turns) for rollout in read_rollouts(ran.path)]) == (0, [1, 1]), path


def test_a_prompt_past_the_context_fails_alone_with_its_line(collect, caplog):
    ran = collect([TASKS[0], {"prompt": "word " * 200}, TASKS[2]], says_index(max_model_len=99), "-n", 2)
    assert (ran.code, [row["_ng_task_index"] for row in ran.rows]) == (1, [0, 0, 2, 2])
    assert "tasks.jsonl, line 2: This model's maximum context length is 99 tokens" in caplog.text + ran.err
    assert [(row["_ng_rollout_index"], "reward" in row) for row in ran.failures] == [(0, False), (1, False)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-p", 1.5], "top_p is 1.5"),
        (["-n", 0], "n is 0"),
        (["--reward", "fuzzy"], "--reward is 'fuzzy'"),
        (["--reward", "absent_module:score"], "No module named 'absent_module'"),
        (["--reward", "last-number"], "line 1: the answer is 'Paris'"),
        (["--env", "json:loads"], "subclass of trueroll.collect.Environment"),
        (["--env", "localhost:8000"], "http://HOST:PORT"),
        (["--answer-column", "gold"], "Check --answer-column"),
        (["--skip-tokenizer-init"], "needs a tokenizer"),
    ],
)
def test_bad_settings_get_one_message_and_leave_no_file(collect, flags, message):
    ran = collect([{"prompt": "Capital?", "answer": "Paris"}], None, *flags)
    assert (ran.code, ran.err.count("\n"), ran.path.exists()) == (2, 1, False)
    assert message in ran.err


@pytest.mark.parametrize("content", [b"my notes", b'{"prompt": "a"}\n', b'{"responses_create_params":{}}'])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_an_existing_file_is_never_changed_unasked(collect, tmp_path, content, flags):
    (tmp_path / "out.jsonl").write_bytes(content)
    ran = collect(TASKS, says_index(), *flags)
    assert (ran.code, ran.path.read_bytes()) == (2, content)
    assert len(collect(TASKS, says_index(), "--overwrite").rows) == 5


def test_the_failures_file_of_a_run_is_not_replaced_while_it_gives_the_tasks(collect, tmp_path):
    tasks = write_jsonl(tmp_path / "out_failures.jsonl", TASKS)
    ran = collect(tasks, says_index(), "--overwrite")
    assert (ran.code, "is the task file" in ran.err, tasks.exists()) == (2, True, True)


@pytest.mark.parametrize("url", ["http://", "http://me:secret@127.0.0.1:port", "http://[::1/?key=secret"])
def test_a_malformed_url_is_refused_without_its_secrets(collect, url):
    ran = collect(TASKS, None, "--env", url)
    assert (ran.code, "http://HOST:PORT" in ran.err, "secret" in ran.err) == (2, True, False)


def test_a_second_writer_is_refused(collect, tmp_path):
    with RolloutWriter(tmp_path / "out.jsonl"):
        assert "Another process is writing" in collect(TASKS, says_index(), "--resume").err


def test_resuming_from_any_cut_gives_the_uninterrupted_file(collect):
    path = collect(TASKS, says_index(), "-n", 3).path
    whole = path.read_bytes()
    first = whole.index(b"\n")
    for cut in (0, 5, first, first + 1, first + 9, len(whole) // 2, len(whole) - 1, len(whole)):
        path.write_bytes(whole[:cut])
        backend = says_index()
        ran = collect(TASKS, backend, "-n", 3, "--resume")
        assert path.read_bytes() == whole
        assert sum(request.params.n for request in backend.requests) == 15 - whole[: cut + 1].count(b"\n")
        assert "pass@3       0.600" in ran.out


def test_resuming_takes_up_the_random_seed(collect):
    path = collect(TASKS, says_index(), seed=None).path
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    collect(TASKS, says_index(), "--resume", seed=None)
    assert path.read_bytes() == whole


def test_a_full_disk_leaves_whole_rows_and_can_be_resumed(collect, monkeypatch):
    whole = collect(TASKS, says_index(), out="whole.jsonl").path.read_bytes()
    write = os.write

    def filling(fd, data):
        if (room := len(whole) // 2 - os.fstat(fd).st_size) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, data[:room])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", filling)
        ran = collect(TASKS, says_index())
    assert (ran.code, len(ran.rows)) == (2, 2)
    assert "No space left on device" in ran.err
    assert collect(TASKS, says_index(), "--resume").path.read_bytes() == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tasks": [*TASKS[:4], {"prompt": "Other"}]}, "the tasks (or --limit) have changed"),
        ({"flags": ["--top-k", 3]}, "sampling was {} and is now {'top_k': 3}"),
        ({"flags": ["-n", 2]}, "n was 1 and is now 2"),
        ({"flags": ["--reward", "exact"]}, "reward was None and is now exact"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"info": {"fingerprint": "abc"}}, "weights was default and is now abc"),
        ({"template": "qwen2_5"}, "chat_template was"),
    ],
)
def test_resuming_refuses_what_would_change_the_rows(collect, change, message):
    path = collect(TASKS, says_index()).path
    path.write_bytes(torn := path.read_bytes()[:-50])
    tasks, flags, info = change.pop("tasks", TASKS), change.pop("flags", []), change.pop("info", {})
    ran = collect(tasks, says_index(**info), "--resume", *flags, **change)
    assert (ran.code, path.read_bytes()) == (2, torn)
    assert message in ran.err


@pytest.mark.parametrize(
    "flags", ["--max-tokens 0", "--max-turns 0", "--concurrency 0", "--retries -1", "--reasoning-history no"]
)
def test_a_flag_out_of_its_range_is_refused_by_name(collect, flags):
    flag, value = flags.split()
    ran = collect(TASKS, None, flag, value)
    assert (ran.code, flag in ran.err, ran.path.exists()) == (2, True, False)


def test_resuming_refuses_a_doubled_row(collect):
    path = collect(TASKS, says_index()).path
    path.write_bytes(path.read_bytes() * 2)
    assert "line 6 is doubled" in collect(TASKS, says_index(), "--resume").err


def test_rows_wait_for_a_slow_task_only_up_to_a_size(tmp_path):
    padding = "x" * 12 * 2**20  # Two such rows may wait, within 32 MiB, and three may not.
    with output.Output(tmp_path / "out.jsonl") as file:
        for place in (1, 0, 3, 4, 5, 2, 6):
            file.add(place, [{"n": place, "padding": padding}])
    assert [json.loads(line)["n"] for line in file.path.read_text().split()] == [0, 1, 3, 4, 5, 2, 6]
