"""Turns with images go on from the sampled ids, and never from those of another image."""

import pytest

from tests.support.chat_models import Agent, content, user
from tests.support.images import png
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder

SHOTS = [png(seed) for seed in range(4)]  # Of one size, so they have the same ids.
END = "<|im_end|>"


@pytest.fixture
def tokenizer(templated):
    return templated("qwen3_vl", vision=True, smol=True)


def spelt(tokenizer, text):
    """A character a token, which no render would give back."""
    return [*(token for char in text for token in tokenizer.encode(char)), tokenizer.token_id(END)]


def browse(agent, count, keeps_ids=False):
    """Returns the messages, which end with one more screenshot."""
    messages = [user(content("Go.", SHOTS[0]))]
    for shot in SHOTS[1 : count + 1]:
        reply = agent.ask(messages, spelt(agent.tokenizer, "click"))
        messages = [*messages, reply | (agent.bundle if keeps_ids else {}), user(content("Now:", shot))]
    return messages


def assert_goes_on(prompt, ids, shots):
    assert (prompt.token_ids[: len(ids)], prompt.prefix_length) == (ids, len(ids))
    assert [span.image for span in prompt.images] == shots


@pytest.mark.parametrize("episode", ["e", None])
def test_ids_and_images_outlive_the_cache_and_a_restart(tokenizer, tmp_path, episode):
    with Recorder(tmp_path / "r.db") as recorder:
        agent = Agent(tokenizer, Episodes(tokenizer, recorder, memory_mb=0.0001), episode=episode)
        messages, ids = browse(agent, 2), agent.ids
    with Recorder(tmp_path / "r.db") as recorder:
        agent.episodes = Episodes(tokenizer, recorder)
        agent.ask(messages, END)
        assert_goes_on(agent.prompt, ids, SHOTS[:3])
        closed = agent.episodes.close(agent.ref.episode)
    assert [(turn["fork"], turn["contiguous"]) for turn in closed["turns"][1:]] == [(None, True)] * 2
    assert len(closed["rows"]) == 1


def test_the_same_words_with_another_image_never_reuse_the_turn(tokenizer):
    agent = Agent(tokenizer, Episodes(tokenizer))
    messages, first = browse(agent, 1), agent.ref.episode
    agent.ask([user(content("Go.", SHOTS[3])), *messages[1:]], END)
    assert (agent.prompt.prefix_length, agent.ref.fork) == (0, "unknown_history")
    assert agent.ref.episode != first


@pytest.mark.parametrize("keeps_ids", [False, True])
@pytest.mark.parametrize(("episode", "place"), [("e", 0), ("e", 2), (None, 2)])
@pytest.mark.parametrize(
    "replacement", [content("Now:"), content("Now:", "[removed]"), content("Now:", png(9, 99))]
)
def test_dropping_or_replacing_an_old_screenshot_is_a_fork_of_its_own(
    tokenizer, episode, place, replacement, keeps_ids
):
    agent = Agent(tokenizer, Episodes(tokenizer), episode=episode)
    messages = browse(agent, 3, keeps_ids)
    messages[place] = user(replacement)
    reply = agent.ask(messages, END)
    assert agent.ref.fork == "image_dropped"
    assert [span.image for span in agent.prompt.images] == [
        span.image for span in tokenizer.prompt(messages).images
    ]
    agent.ask([*messages, reply, user("On.")], END)
    assert agent.ref.fork is None


def test_other_changes_keep_their_own_causes(tokenizer):
    agent = Agent(tokenizer, Episodes(tokenizer), episode="e")
    messages = browse(agent, 3)
    agent.ask([*messages[:2], user(content("Other words:", SHOTS[1])), *messages[3:]], END)
    assert agent.ref.fork == "edited"
    agent.ask([user("A summary.")], END)
    assert agent.ref.fork == "compaction"


def test_another_servers_ids_are_kept_if_they_hold_these_images(tokenizer):
    agent = Agent(tokenizer, Episodes(tokenizer))
    messages = browse(agent, 3, keeps_ids=True)
    assert_goes_on(Episodes(tokenizer).begin(messages), agent.ids, SHOTS)
    messages[2] = user(content("Now:", png(9, 200, 200)))
    prompt = Episodes(tokenizer).begin(messages)
    assert (prompt.prefix_length, prompt.fork) == (0, "edited")


def test_a_placeholder_that_an_agent_adds_to_a_cut_reply_stays_text(tokenizer):
    agent = Agent(tokenizer, Episodes(tokenizer))
    reply = agent.ask(first := [user(content(SHOTS[0]))], "I see")
    prompt = agent.episodes.begin([*first, reply | {"content": "I see <|image_pad|>"}, user("On.")])
    assert_goes_on(prompt, agent.ids, SHOTS[:1])
    assert tokenizer.image_processor.placeholder_id not in prompt.token_ids[prompt.prefix_length :]


def test_a_placeholder_sampled_before_the_first_image_forks_and_becomes_text(tokenizer):
    agent = Agent(tokenizer, Episodes(tokenizer), episode="e")
    reply = agent.ask([user("Q")], f"a<|image_pad|>b{END}")
    agent.ask([user("Q"), reply, user(content(SHOTS[0]))], END)
    [span] = agent.prompt.images
    assert agent.ref.fork == "placeholder_mismatch"
    assert agent.prompt.token_ids.count(tokenizer.image_processor.placeholder_id) == span.end - span.start
