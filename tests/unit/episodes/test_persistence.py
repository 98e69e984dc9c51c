"""With a record, a client sees no eviction and no restart. Without one, a lost episode is an error."""

import random
import shutil

import pytest

from tests.support.chat_models import DIM, Agent, result, user
from trueroll.episodes import ClosedEpisodeError, Episodes, LostEpisodeError, UnknownEpisodeError
from trueroll.rollouts import Recorder, read_rollouts

UN_DER, UNDER = [419, 1223, 2], [5941, 2]
Q = [user("Q")]
CALL = '<tool_call>\n{"name": "dim", "arguments": {"level":0.50}}\n</tool_call><|im_end|>'


def killed(recorder, folder):
    """The record as a kill would leave it."""
    path = shutil.copytree(recorder.path.parent, folder) / recorder.path.name
    recorder.close()
    return Recorder(path)


@pytest.mark.parametrize("name", ["r.jsonl", "r.db"])
@pytest.mark.parametrize("seed", range(2))
def test_a_server_that_forgets_and_is_killed_answers_as_one_that_does_not(templated, tmp_path, name, seed):
    chance, tokenizer, policy = random.Random(seed), templated("qwen3"), ("keep", "fork")[seed]
    steady = Agent(tokenizer, Episodes(tokenizer, reasoning=policy))
    recorder = Recorder(tmp_path / "first" / name)
    histories = []
    for step in range(60):
        if step % 10 == 0:
            recorder = killed(recorder, tmp_path / str(step))
            shaky = Agent(tokenizer, Episodes(tokenizer, recorder, policy, memory_mb=0.004))
        episode, messages = chance.choice([*histories[-6:], (chance.choice("ab"), Q)])
        if chance.random() < 0.15:
            place = chance.randrange(len(messages))
            change = {chance.choice(["content", "reasoning_content"]): "edit"}
            messages = [*messages[:place], messages[place] | change, *messages[place + 1 :]]
        text = chance.choice(["", "<think>\nhm\n</think>"]) + chance.choice(["x", "y<|im_end|>", CALL])
        tools = [DIM] if chance.random() < 0.9 else None
        reply = steady.ask(messages, text, tools, episode=episode)
        prompt = shaky.episodes.begin(messages, tools, episode=episode)
        assert (prompt.token_ids, prompt.warnings) == (steady.prompt.token_ids, steady.prompt.warnings)
        assert shaky.episodes.commit(prompt, *steady.committed) == steady.ref
        histories.append((episode, [*messages, reply, result(reply) if "tool_calls" in reply else user("R")]))
    with recorder:
        for episode in {episode for episode, _ in histories}:
            assert shaky.episodes.fetch(episode) == steady.episodes.fetch(episode)
            assert shaky.episodes.close(episode, 1.0) == steady.episodes.close(episode, 1.0)


@pytest.mark.parametrize("name", ["r.jsonl", "r.db"])
@pytest.mark.parametrize("episode", ["e", None])
def test_turn_numbers_rewards_and_the_close_go_on_after_a_kill(smol, tmp_path, name, episode):
    recorder = Recorder(tmp_path / "first" / name)
    agent = Agent(smol, Episodes(smol, recorder), episode=episode)
    messages, first_ids = [*Q, agent.ask(Q, UN_DER), user("R")], agent.ids
    episode_id = agent.ref.episode
    agent.episodes = Episodes(smol, recorder := killed(recorder, tmp_path / "second"))
    agent.ask(messages, UNDER)
    assert (agent.ref, agent.ids[: len(first_ids)]) == ((episode_id, 1, None), first_ids)
    agent.episodes.reward(episode_id, -1.0, turn=0)
    closed = agent.episodes.close(episode_id, 1.0)
    with killed(recorder, tmp_path / "third") as recorder:
        episodes = Episodes(smol, recorder)
        assert episodes.close(episode_id, 1.0) == closed
        with pytest.raises(ClosedEpisodeError):
            episodes.begin(Q, episode=episode_id)
        assert episodes.reward(episode_id, 2.0) == (1.0, False)
    [rollout] = read_rollouts(recorder.path)
    assert (rollout.reward, rollout.interrupted, [turn.reward for turn in rollout.turns]) == (
        2,
        False,
        [-1, None],
    )


def test_a_stop_keeps_a_stores_episodes_open_and_ends_those_of_a_jsonl_file(smol, tmp_path):
    for name, turn in (("r.db", 1), ("r.jsonl", 0)):
        with Recorder(tmp_path / name) as recorder:
            messages = [*Q, Agent(smol, Episodes(smol, recorder), episode="e").ask(Q, UN_DER), user("R")]
        with Recorder(tmp_path / name) as recorder:
            (agent := Agent(smol, Episodes(smol, recorder), episode="e")).ask(messages, UNDER)
            assert agent.ref.turn == turn


def test_ids_of_another_tokenizer_are_never_continued(smol, templated, tmp_path):
    with Recorder(tmp_path / "r.db") as recorder:
        messages = [*Q, Agent(smol, Episodes(smol, recorder), episode="e").ask(Q, UN_DER), user("R")]
    with Recorder(tmp_path / "r.db") as recorder:
        prompt = Episodes(templated("qwen2_5"), recorder).begin(messages, episode="e")
    assert (prompt.prefix_length, prompt.fork) == (0, "unknown_history")


def test_without_a_record_closed_and_then_unnamed_episodes_go_first_and_a_loss_is_an_error(smol, caplog):
    episodes = Episodes(smol, memory_mb=0.4)
    agent = Agent(smol, episodes)

    def open_episode(name):
        agent.ask([user(f"{random.Random(name).random()}" + " word" * 2000)], UNDER, episode=name)
        return agent.ref.episode

    oldest_first = [open_episode(name) for name in ("named", None, "closed")]
    episodes.close("closed")
    evicted = []
    for number in range(40):
        open_episode(f"later {number}")
        kept = {episode["id"] for episode in episodes.overview()}
        evicted += [name for name in oldest_first[::-1] if name not in {*kept, *evicted}]
        assert evicted == oldest_first[::-1][: len(evicted)]
    assert len(evicted) == 3 and "The open episode 'named' was evicted" in caplog.text
    for call in (
        lambda: open_episode("named"),
        lambda: episodes.close("named"),
        lambda: episodes.reward("named", 1),
    ):
        with pytest.raises(LostEpisodeError, match="--record"):
            call()
    with pytest.raises(UnknownEpisodeError):
        episodes.fetch("closed")


def test_a_reply_that_was_asked_for_again_is_masked_and_the_samples_of_one_request_are_not(smol):
    agent = Agent(smol, Episodes(smol), episode="e")
    messages = [*Q, agent.ask(Q, UNDER), user("R")]
    agent.ask(messages, "lost<|im_end|>")
    prompt = agent.episodes.begin(messages, episode="e")
    for index in (1, 0):
        agent.answer(prompt, f"kept {index}<|im_end|>", index=index)
    agent.episodes.close("e", 0.0)
    agent.episodes.reward("e", 1.0)
    rows = agent.episodes.fetch("e")["rows"]
    found = [
        ([turn["id"] for turn in row["trueroll"]["turns"]], row["reward"], row.get("mask_sample"))
        for row in rows
    ]
    assert found == [([0, 2], 1.0, None), ([3], 1.0, None), ([1], None, True)]
