import json
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat_models import DIM, Agent, assistant, call, result, user
from tests.support.template_sweep import written_by_model
from trueroll.core import RequestError
from trueroll.episodes import ClosedEpisodeError, Episodes, UnknownEpisodeError
from trueroll.rollouts import Recorder, Rollout, flatten, read_rollouts
from trueroll.rollouts.store import Store

UN_DER, UNDER = [419, 1223, 2], [5941, 2]
CALL = '<tool_call>\n{"name": "dim", "arguments": {"level":0.50,"fade":false}}\n</tool_call><|im_end|>'
Q = [user("Q")]


def agent_for(tokenizer, episode="e", **options):
    return Agent(tokenizer, Episodes(tokenizer, **options), episode=episode)


def system(text):
    return {"role": "system", "content": text}


def rows(agent, episode=None):
    return [Rollout.from_row(row) for row in agent.episodes.fetch(episode or agent.ref.episode)["rows"]]


def trained(agent):
    """Per row, the text that carries loss."""
    flat = [each for rollout in rows(agent) for each in flatten(rollout)]
    ids = (
        [int(token) for token, loss in zip(row.token_ids, row.loss_mask, strict=True) if loss] for row in flat
    )
    return sorted(agent.tokenizer.decode(some, skip_special_tokens=True) for some in ids)


def extends(agent, ids):
    return agent.prompt.token_ids[: len(ids)] == tuple(ids)


@pytest.mark.parametrize("episode", ["e", None])
def test_sampled_ids_are_not_retokenised(smol, episode):
    agent = agent_for(smol, episode)
    reply, first = agent.ask(Q, UN_DER), agent.ids
    assert reply == assistant("under")
    agent.ask([*Q, reply, user("R")], UNDER)
    assert extends(agent, first) and agent.ref.fork is None
    assert trained(agent) == ["underunder"]


def test_recognition_can_be_turned_off(smol):
    agent = agent_for(smol, None, recognise=False)
    messages = [*Q, agent.ask(Q, UN_DER), user("R")]
    assert list(agent.episodes.begin(messages).token_ids) == smol.render(messages)
    assert agent.episodes.begin(messages, episode=agent.ref.episode).prefix_length == len(agent.ids)


@pytest.mark.parametrize("echo_reasoning", [True, False])
@pytest.mark.parametrize("answer", ["\n\n7", ""])
@pytest.mark.parametrize(("policy", "fork", "count"), [("keep", None, 1), ("fork", "reasoning_dropped", 2)])
def test_dropped_reasoning_follows_the_policy(templated, policy, fork, count, answer, echo_reasoning):
    agent = agent_for(templated("qwen3"), reasoning=policy)
    reply = agent.ask(Q, f"<think>\nsmall one\n</think>{answer}<|im_end|>")
    agent.ask(
        [*Q, reply if echo_reasoning else assistant(reply["content"]), user("Another.")], "11<|im_end|>"
    )
    assert (agent.ref.fork, len(rows(agent))) == (fork, count)
    assert ("small one" in agent.tokenizer.decode(agent.prompt.token_ids)) == (policy == "keep")
    assert "".join(trained(agent)).count("small one") == 1


def test_reasoning_that_the_template_keeps_does_not_fork(templated):
    agent = agent_for(templated("qwen3"), reasoning="fork")
    reply = agent.ask(Q, f"<think>\nhm\n</think>\n\n{CALL}", [DIM])
    messages = [*Q, reply, result(reply)]
    messages += [agent.ask(messages, "ok<|im_end|>", [DIM]), user("R")]
    assert agent.ref.fork is None
    assert agent.episodes.begin(messages, [DIM], episode="e").fork == "reasoning_dropped"


def test_inline_reasoning_is_the_same_turn_and_other_reasoning_is_an_edit(templated):
    agent = agent_for(templated("qwen3"))
    agent.ask(Q, "<think>\nhm\n</think>\n\n7<|im_end|>")
    for echo, fork in ((assistant("<think>hm</think>7"), None), (assistant("7", reasoning="no"), "edited")):
        assert agent.episodes.begin([*Q, echo, user("R")], episode="e").fork == fork


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink"])
def test_reserialised_arguments_are_the_same_turn_and_changed_ones_an_edit(templated, name):
    agent = agent_for(templated(name))
    agent.ask(Q, CALL, [DIM])
    first = agent.ids
    echo = assistant("", tool_calls=[call('{"fade": false, "level": 0.5}')])
    agent.ask([*Q, echo, result(echo)], "A<|im_end|>", [DIM])
    assert extends(agent, first) and agent.ref.fork is None
    edit = assistant("", tool_calls=[call('{"fade": false, "level": 0.9}')])
    agent.ask([*Q, edit, result(edit)], "B<|im_end|>", [DIM])
    assert agent.ref.fork == "edited" and "0.9" in agent.tokenizer.decode(agent.prompt.token_ids)
    assert trained(agent) == [CALL.removesuffix("<|im_end|>") + "A", "B"]


@pytest.mark.parametrize("bundled", [False, True])
def test_an_edit_keeps_the_sampled_ids_before_it(smol, bundled):
    agent = agent_for(smol)
    messages, first = [*Q, agent.ask(Q, UN_DER), user("R")], agent.ids
    agent.ask(messages, "A<|im_end|>")
    agent.ask([*messages, assistant("changed", **agent.bundle if bundled else {}), user("S")], "B<|im_end|>")
    assert extends(agent, first) and agent.ref.fork == "edited"
    assert smol.decode(agent.ids).count("changed") == 1
    assert sorted("".join(trained(agent))) == sorted("underAB")


def test_sub_agents_and_retries_branch_without_shattering(smol):
    agent = agent_for(smol)
    a, b = [system("A"), *Q], [system("B"), *Q]
    for messages, word in ((a, "a1"), (b, "b1"), (a, "a2"), (b, "b2")):
        messages += [agent.ask(messages, f"{word}<|im_end|>"), user("R")]
    older, older_ids = agent.ask(a, "old<|im_end|>"), agent.ids
    agent.ask(a, "new<|im_end|>")
    agent.ask([*a, older, user("S")], "a4<|im_end|>")
    assert extends(agent, older_ids)
    agent.ask([system("A"), user("In short: ...")], "c<|im_end|>")
    forks = [turn["fork"] for turn in agent.episodes.fetch("e")["turns"]]
    assert forks == [None, "sub_agent", None, None, None, "retry", None, "compaction"]
    assert trained(agent) == ["a1a2olda4", "b1b2", "c", "new"]
    assert [rollout.text for rollout in rows(agent) if rollout.unused] == ["new"]


def test_a_reply_cut_at_a_stop_string_is_recognised_by_its_text(smol):
    agent = agent_for(smol)
    reply, first = agent.ask(Q, [369, 9617, 487, 19369, 198], stop=["</ans>"]), agent.ids
    assert reply == assistant("ab") and first[-1] == 19369
    bundled = [*Q, reply | agent.bundle, user("R")]
    agent.ask([*Q, reply, user("R")], UNDER)
    assert extends(agent, [*first, 2, 198])
    assert Episodes(smol).begin(bundled, stop=["</ans>"]).token_ids == agent.prompt.token_ids


def test_two_samples_with_the_same_ids_stay_two_rollouts(smol):
    agent = agent_for(smol, None)
    prompt = agent.episodes.begin(Q)
    messages = [*Q, agent.answer(prompt, UN_DER), user("R")]
    agent.answer(prompt, UN_DER, index=1)
    agent.episodes.begin(messages, peek=True)
    agent.episodes.release(agent.episodes.begin(messages))  # A request that failed.
    for later in [agent.episodes.begin(messages), agent.episodes.begin(messages)]:
        agent.answer(later, UNDER)
    assert [[len(row.turns) for row in rows(agent, prompt.episode_of(i))] for i in (0, 1)] == [[2], [2]]


def test_the_same_text_from_other_ids_is_ambiguous_unless_the_client_says_which(smol):
    agent = agent_for(smol, None)
    reply, bundle, first = agent.ask(Q, UN_DER), agent.bundle, agent.ids
    agent.ask(Q, UNDER)
    assert agent.episodes.begin([*Q, reply, user("R")]).fork == "ambiguous"
    agent.ask([*Q, reply | bundle, user("R")], UNDER)
    assert extends(agent, first) and trained(agent) == ["underunder"]


def test_call_ids_tell_equal_calls_apart(templated):
    agent = agent_for(templated("qwen2_5"), None)
    reply, first = agent.ask(Q, CALL, [DIM]), agent.ids
    agent.ask(Q, CALL.replace("0.50", "0.5"), [DIM])
    agent.ask([*Q, reply, result(reply)], "ok", [DIM])
    assert extends(agent, first)


def test_call_ids_may_change_between_requests_but_not_which_result_is_whose(templated):
    agent = agent_for(templated("qwen2_5"))
    agent.ask(Q, CALL.removesuffix("<|im_end|>") + "\n" + CALL, [DIM])

    def history(call_ids, *results):
        calls = [call('{"level":0.5,"fade":false}', call_id=one) for one in call_ids]
        answers = [{"role": "tool", "tool_call_id": one, "content": r} for one, r in results]
        return [*Q, assistant(None, tool_calls=calls), *answers]

    later = [agent.ask(history("ab", "a1", "b2"), "ok<|im_end|>", [DIM]), user("R")]
    orders = (("x1", "y2"), ("y2", "x1"), ("y1", "x2"))
    forks = [agent.episodes.begin(history("xy", *one) + later, [DIM], episode="e").fork for one in orders]
    assert forks == [None, None, "unknown_history"]


def test_other_tools_fork_and_arguments_that_only_change_the_header_do_not(templated):
    agent = agent_for(templated("qwen3"))
    messages = [*Q, agent.ask(Q, "7<|im_end|>"), user("R")]
    assert agent.episodes.begin(messages, [DIM], episode="e").fork == "tools_changed"
    quiet = agent.episodes.begin(messages, episode="e", chat_template_kwargs={"enable_thinking": False})
    assert quiet.fork is None and agent.tokenizer.decode(quiet.token_ids).endswith("</think>\n\n")


def test_a_cut_reply_is_continued_in_place(smol):
    agent = agent_for(smol)
    reply, first = agent.ask(Q, [419, 1223]), agent.ids
    agent.ask([*Q, reply], " it<|im_end|>", continue_final_message=True)
    assert agent.prompt.token_ids == first
    agent.ask([*Q, assistant("under it"), user("R")], UNDER)
    assert trained(agent) == ["under itunder"]


@pytest.fixture(params=["remembered", "restarted"])
def later(request, templated):
    """Three turns with their token fields, and the server that gets the fourth."""
    agent, messages = agent_for(templated("qwen3"), None), [user("First.")]
    for text in (f"<think>\nhm\n</think>\n\n{CALL}", "<think>\ncut", "Third.<|im_end|>"):
        reply = agent.ask(messages, text, [DIM]) | agent.bundle
        messages += [reply, result(reply) if "tool_calls" in reply else user("More.")]
    return agent.episodes if request.param == "remembered" else Episodes(agent.tokenizer), agent, messages


def without_ids(messages):
    return [{key: value for key, value in each.items() if not key.endswith("token_ids")} for each in messages]


def test_a_prefix_is_honoured_whether_given_or_derived(later):
    episodes, agent, messages = later
    derived = episodes.begin(messages, [DIM], peek=True)
    given = episodes.begin(without_ids(messages), [DIM], required_prefix=list(agent.ids))
    tail = "\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"
    assert derived.token_ids == given.token_ids == (*agent.ids, *agent.tokenizer.encode(tail))


@pytest.mark.parametrize(
    ("place", "change"),
    [
        (0, {"content": "First"}),
        (1, {"tool_calls": [call('{"level": 0.9}')]}),
        (2, {"content": "failed"}),
        (3, {"reasoning_content": "other"}),
        (5, {"content": "Third"}),
    ],
)
def test_an_edit_is_never_lost_under_a_prefix(later, place, change):
    episodes, agent, messages = later
    messages[place] |= change
    prompt = episodes.begin(messages, [DIM])
    assert prompt.fork == "edited" and prompt.token_ids[: len(agent.ids)] != agent.ids
    with pytest.raises(RequestError, match="required_prefix_token_ids cannot be honoured"):
        episodes.begin(messages, [DIM], required_prefix=agent.ids)


def test_messages_after_the_prefix_neither_vanish_nor_double(later):
    episodes, agent, messages = later
    messages += [assistant("Injected."), user("Last.")]
    for required in (None, agent.ids):
        prompt = episodes.begin(messages, [DIM], required_prefix=required)
        text = agent.tokenizer.decode(prompt.token_ids)
        assert prompt.token_ids[: len(agent.ids)] == agent.ids
        assert [text.count(word) for word in ("Third.", "More.", "Injected.", "Last.")] == [1, 2, 1, 1]


@pytest.mark.parametrize(
    "name", ["mistral_medium_3_5", "llama3_1", "glm4moe", "gptoss", "gemma4", "qwen3_coder"]
)
def test_empty_cut_and_tool_turns_go_on_alike_from_memory_and_from_a_prefix(templated, name):
    tokenizer, messages = templated(name), [user("Ask.")]
    agent = agent_for(tokenizer)
    calling = assistant("", tool_calls=[call('{"room": "hall"}')])
    answer = written_by_model(tokenizer, messages, [DIM], assistant("hall"), [user("R")], "hall")
    called = written_by_model(tokenizer, messages, [DIM], calling, [result(calling)], "hall")
    for text in (answer.replace("hall", ""), called, answer.partition("ll")[0], answer):
        reply = agent.ask(messages, text, [DIM])
        messages += [reply, result(reply) if "tool_calls" in reply else user("R")]
        remembered = agent.episodes.begin(messages, [DIM], episode="e", peek=True)
        restarted = Episodes(tokenizer).begin(messages, [DIM], required_prefix=agent.ids)
        assert (remembered.fork, remembered.token_ids) == (None, restarted.token_ids)


def test_empty_token_fields_are_no_prefix_and_bad_ones_are_refused(smol):
    episodes = Episodes(smol)
    messages = [*Q, assistant("a", prompt_token_ids=[], generation_token_ids=[]), user("R")]
    assert list(episodes.begin(messages, required_prefix=[]).token_ids) == smol.render(messages)
    for bad in ("ab", [[1]], [1.5], [-1], 7):
        with pytest.raises(RequestError, match="token"):
            episodes.begin(messages, required_prefix=bad)
        with pytest.raises(RequestError, match="token"):
            episodes.begin([*Q, assistant("a", prompt_token_ids=[1], generation_token_ids=bad), user("R")])


def test_rewards_and_closing(smol, tmp_path):
    with Recorder(tmp_path / "out.jsonl") as recorder:
        agent = agent_for(smol, recorder=recorder)
        episodes = agent.episodes
        with pytest.raises(UnknownEpisodeError):
            episodes.reward("e", 1)
        agent.ask([*Q, agent.ask(Q, UN_DER), user("R")], UNDER)
        for bad in (float("nan"), "1", True, 10**400):
            with pytest.raises(RequestError, match="finite"):
                episodes.reward("e", bad)
        episodes.reward("e", 0, {"task": "t"})
        under_way = episodes.begin(Q, episode="e")
        closed = episodes.close("e", 0.5)
        assert closed == episodes.close("e", 0.5) == episodes.fetch("e")
        assert [json.loads(line) for line in (tmp_path / "out.jsonl").open()] == closed["rows"]
        assert episodes.close("e", 0.5, {"task": "t"}) == closed
        for late in (
            lambda: episodes.close("e", 0.5, {"task": "other"}),
            lambda: agent.ask(Q, UNDER),
        ):
            with pytest.raises(ClosedEpisodeError):
                late()
        agent.answer(under_way, UNDER)
        episodes.reward("e", 1)
    written = [(len(row.turns), row.reward, row.row["task"]) for row in read_rollouts(tmp_path / "out.jsonl")]
    assert written == [(2, 1, "t"), (1, 1, "t")]


def test_what_the_event_loop_calls_does_not_wait_for_the_store(smol):
    agent = agent_for(smol, recorder=(recorder := Recorder()))
    abandoned = agent.episodes.begin([*Q, agent.ask(Q, UNDER), user("R")], episode="e")
    with ThreadPoolExecutor(1) as pool, recorder.transaction():
        pool.submit(agent.episodes.release, abandoned).result(60)
        assert pool.submit(agent.episodes.stats).result(60)["turns"] == 1


def test_an_episode_that_is_being_written_holds_up_no_other(smol, tmp_path, monkeypatch):
    writing, go_on, rows_of = threading.Event(), threading.Event(), Store.rows

    def make_rows_slowly(*arguments):
        if not writing.is_set():
            writing.set()
            assert go_on.wait(60)
        return rows_of(*arguments)

    with Recorder(tmp_path / "out.jsonl") as recorder, ThreadPoolExecutor(3) as pool:
        episodes = Episodes(smol, recorder)
        long, other = (Agent(smol, episodes, episode=name) for name in ("long", "other"))
        long.ask(Q, UNDER)
        monkeypatch.setattr(Store, "rows", make_rows_slowly)
        first = pool.submit(episodes.close, "long", 1.0)
        try:
            assert writing.wait(60)
            late = pool.submit(episodes.reward, "long", 0.0)
            pool.submit(other.ask, Q, UNDER).result(60)
            assert pool.submit(episodes.close, "other", 0.5).result(60)["closed"]
        finally:
            go_on.set()
        first.result()
        late.result()
    rows = [(row.episode, row.reward) for row in read_rollouts(tmp_path / "out.jsonl")]
    assert rows == [("other", 0.5), ("long", 0.0)]


def test_an_evicted_history_forks_and_does_not_attach_to_a_lookalike(smol):
    agent = agent_for(smol, None, memory_mb=0.05)
    messages = [*Q, agent.ask(Q, UN_DER), user("R")]
    for number in range(30):
        agent.ask([user(f"Q{number}" + " word" * 300)], UNDER)
        assert agent.episodes.stats()["bytes"] <= 0.05 * 2**20
    assert agent.episodes.begin(messages).fork == "evicted"
    agent.ask(Q, UNDER)
    assert agent.episodes.begin(messages).fork == "ambiguous"


def test_a_store_in_memory_stays_within_the_budget(smol):
    agent = agent_for(smol, None, recorder=(recorder := Recorder()), memory_mb=1)
    for number in range(200):
        messages = [user(f"{number}" + " word" * 300)]
        agent.ask([*messages, agent.ask(messages, " under" * 50), user("R")], UNDER)
    held = recorder.store.value("PRAGMA page_count") * recorder.store.value("PRAGMA page_size")
    assert agent.episodes.stats()["evicted"] > 50 and 2**19 < held < 2**20


@pytest.mark.parametrize("seed", range(6))
def test_random_agents_train_each_sampled_token_once(templated, tmp_path, seed):
    rng, tokenizer = random.Random(seed), templated("qwen3")
    histories, sampled, pending = [], [], []
    with Recorder(tmp_path / "out.jsonl") as recorder:
        agent = agent_for(tokenizer, recorder=recorder, memory_mb=0.01, reasoning=("keep", "fork")[seed % 2])
        for _ in range(120):
            episode, messages = rng.choice([*histories[-8:], (rng.choice([None, None, "a", "b"]), Q)])
            if rng.random() < 0.15:
                place = rng.randrange(len(messages))
                messages = [*messages[:place], messages[place] | {"content": "edit"}, *messages[place + 1 :]]
            pending.append((episode, messages, agent.episodes.begin(messages, episode=episode)))
            while pending and rng.random() < 0.6:
                episode, messages, prompt = pending.pop(rng.randrange(len(pending)))
                text = (
                    rng.choice(["", "<think>\nhm\n</think>"])
                    + rng.choice("xy")
                    + rng.choice(["", "<|im_end|>"])
                )
                histories.append((episode, [*messages, agent.answer(prompt, text), user("R")]))
                sampled.append(agent.ids)
                assert prompt.fork or len(messages) == 1 or prompt.prefix_length
                assert tokenizer.decode(agent.ids).count("edit") == json.dumps(messages).count("edit")
    rollouts = list(read_rollouts(tmp_path / "out.jsonl"))
    assert not any(rollout.breaks for rollout in rollouts)
    recorded = [(*turn.prompt_token_ids, *turn.token_ids) for rollout in rollouts for turn in rollout.turns]
    assert sorted(recorded) == sorted(sampled)


def test_an_answered_turn_survives_a_kill(tmp_path):
    code = f"""
import os
from tests.support.chat_models import Agent, tokenizer_for, user
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder
tokenizer = tokenizer_for({str(tmp_path)!r}, "smollm2")
agent = Agent(tokenizer, Episodes(tokenizer, Recorder({str(tmp_path / "out.jsonl")!r})))
agent.ask([user("Q"), agent.ask([user("Q")], "one"), user("R")], "two")
os.kill(os.getpid(), 9)
"""
    root = __file__.rpartition("tests")[0]
    assert subprocess.run([sys.executable, "-c", code], cwd=root).returncode == -signal.SIGKILL
    assert [(len(row.turns), row.text) for row in read_rollouts(tmp_path / "out.jsonl")] == [(2, "two")]
