from collections import Counter
from dataclasses import dataclass

from tests.support.fake_upstream import request
from trueroll.gateway.pool.placement import Placement

SYSTEM = list(range(1000, 1500))


@dataclass(eq=False)
class Upstream:
    running: int = 0


def turn(episode):
    return request([*SYSTEM, episode], affinity_key=str(episode))


def test_episodes_with_one_system_prompt_spread_although_no_sample_is_running():
    placement, upstreams = Placement(), [Upstream() for _ in range(8)]
    homes = [placement.choose(turn(episode), upstreams) for episode in range(128)]
    assert max(Counter(homes).values()) <= 1.5 * 128 / 8
    assert [placement.choose(turn(episode), upstreams) for episode in range(128)] == homes


def test_closed_episodes_make_room():
    placement, upstreams = Placement(), [Upstream(), Upstream()]
    homes = {episode: placement.choose(turn(episode), upstreams) for episode in range(40)}
    for episode, home in homes.items():
        if home is upstreams[0]:
            placement.close(str(episode))
    assert {placement.choose(turn(episode), upstreams) for episode in range(40, 50)} == {upstreams[0]}


def test_an_episode_moves_only_from_an_upstream_that_is_far_busier_and_then_stays():
    placement, upstreams = Placement(), [Upstream(running=10) for _ in range(3)]
    home = placement.choose(turn(0), upstreams)
    home.running = 20
    assert placement.choose(turn(0), upstreams) is home
    home.running = 40
    moved_to = placement.choose(turn(0), upstreams)
    assert moved_to is not home
    home.running = 0
    assert placement.choose(turn(0), upstreams) is moved_to
