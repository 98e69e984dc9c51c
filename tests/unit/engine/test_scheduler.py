"""The scheduler against a model of integers, in which KV and states hold all that they depend on."""

import random
from array import array
from collections import Counter
from itertools import groupby

import pytest

from tests.support.invariants import check_invariants
from trueroll.engine.scheduling import PagePool, Pools, Scheduler, Sequence, SlotPool, WindowPool
from trueroll.engine.scheduling.pages import root_key, window_span

PAGE = 4


class Toy(Sequence):
    def __init__(self, world, name, tokens, new, salt=None, logits_from=None, pending_forks=0, priority=0):
        logits_from = len(tokens) - 1 if logits_from is None else logits_from
        super().__init__(tokens, logits_from, pending_forks, priority)
        self.page_keys = [root_key(salt, "weights")]
        self.world, self.name, self.new, self.salt = world, name, new, salt
        self.prompt = list(tokens)
        self.scored = []

    def fork(self, place):
        return Toy(self.world, self.name, self.prompt, self.new, self.salt)


def next_token(tokens, place):
    return hash((*tokens, place)) >> 7 & 1  # Two ids, so that shared prefixes are common.


def alone(prompt, new, place):
    tokens = list(prompt)
    for _ in range(new):
        tokens.append(next_token(tokens, place))
    return tokens


class World:
    def __init__(
        self,
        pages=100,
        max_seqs=8,
        max_tokens=64,
        max_idle=None,
        guesser=None,
        window=0,
        window_pages=100,
        slots=0,
        max_idle_states=None,
        prefix_caching=True,
    ):
        self.guesser, self.window = guesser, window
        windows = WindowPool(window_pages, PAGE, max_idle, window=window) if window else None
        states = SlotPool(slots, max_idle_states) if slots else None
        self.max_seqs, self.max_tokens = max_seqs, max_tokens
        pools = Pools(PagePool(pages, PAGE, max_idle), windows, states)
        self.scheduler = Scheduler(pools, max_seqs, max_tokens, prefix_caching)
        self.kv = {}  # By store, page and place.
        self.states = {}
        self.version = 0
        self.fed = Counter()
        self.done = {}
        self.plans = []

    def add(self, name, prompt, new, n=1, **options):
        self.scheduler.add(toy := Toy(self, name, prompt, new, pending_forks=n - 1, **options))
        return toy

    def value(self, toy, tokens):
        return self.version, toy.salt, tuple(tokens)

    def places(self, toy, start, end, draft, looking_back=False):
        tokens = [*toy.tokens, *draft]
        stores = [("pages", 0 if looking_back else start)]
        if self.window:
            stores.append(("window_pages", max(start + 1 - self.window, 0) if looking_back else start))
        for store, first in stores:
            for position in range(first, end):
                page = getattr(toy, store)[position // PAGE]
                yield (store, page, position % PAGE), self.value(toy, tokens[: position + 1])

    def copy(self, copies):
        for store, source, target in copies:
            if store == "slots":
                self.states[target] = self.states[source]
            else:
                self.kv |= {(store, target, at): self.kv.get((store, source, at)) for at in range(PAGE)}

    def advance_state(self, toy, start, end):
        if start:
            stale = toy.has_stale_kv
            assert self.states[toy.slot][stale:] == self.value(toy, toy.tokens[:start])[stale:]
        self.states[toy.slot] = self.value(toy, toy.tokens[:end])
        if toy.has_stale_kv:
            self.states[toy.slot] = ("stale", *self.states[toy.slot][1:])

    def step(self):
        self.plans.append(plan := self.scheduler.plan())
        for at, toy in enumerate(plan.sequences if self.guesser else ()):
            left = len(toy.prompt) + toy.new - len(toy.tokens)
            if plan.starts[at] == len(toy.tokens) - 1 >= len(toy.prompt):
                self.scheduler.speculate(
                    plan, at, array("i", self.guesser.choices([0, 1], k=min(left - 1, 3)))
                )
        drafts = {plan.sequences[at]: list(guess) for at, guess in plan.drafts.items()}
        assert plan.sequences or plan.forked
        assert sum(plan.counts) <= self.max_tokens and min(plan.counts, default=1) >= 1
        assert len(plan.sequences) + len(plan.forked) == len(self.scheduler.running) <= self.max_seqs
        self.copy(plan.copies)
        chunks = list(zip(plan.sequences, plan.starts, plan.counts, plan.outputs, strict=True))
        written = [
            item
            for toy, start, count, _ in chunks
            for item in self.places(toy, start, start + count, drafts.get(toy, []))
        ]
        assert len(dict(written)) == len(written)
        self.kv.update(written)

        finished = []
        for toy, start, count, outputs in chunks + [(toy, toy.num_computed, 0, 0) for toy in plan.forked]:
            end, draft = start + count, drafts.get(toy, [])
            for place, value in self.places(toy, start, end, draft, looking_back=True):
                assert self.kv[place][toy.has_stale_kv :] == value[toy.has_stale_kv :]
            if self.scheduler.pools.slots:
                self.advance_state(toy, start, end)
            self.fed.update((toy.name, position) for position in range(start, min(end, len(toy.prompt))))
            assert outputs <= count
            toy.scored += range(end - outputs, end)
            if end >= len(toy.tokens) and not toy.pending_forks:
                assert outputs or not count
                for guess in [*draft, None]:
                    toy.tokens.append(next_token(toy.tokens, toy.order.index_in_group))
                    if toy.tokens[-1] != guess:
                        break
                if len(toy.tokens) == len(toy.prompt) + toy.new:
                    assert (toy.name, toy.order.index_in_group) not in self.done
                    self.done[toy.name, toy.order.index_in_group] = list(toy.tokens)
                    finished.append(toy)
        self.copy(self.scheduler.commit(plan, finished))
        check_invariants(self.scheduler)

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.has_work():
                assert self.scheduler.pools.pages.used == 0
                return
            self.step()
        pytest.fail("livelock")


KINDS = {"full": {}, "window": {"window": 6}, "state": {"slots": 20}, "both": {"window": 6, "slots": 20}}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.mark.parametrize("seed", range(200))
def test_any_load_ends_with_each_sample_as_if_alone(seed):
    rng = random.Random(seed)
    longest = rng.choice([8, 16, 32])
    window, slots = rng.choice([0, 0, 0, 1, 4, 5, 6, 11, 40]), rng.choice([0, 0, 0, 2, 3, 8, 50])
    world = World(
        pages=longest // PAGE + rng.choice([1, 1, 2, 5, 40]),
        window=window,
        window_pages=min(window_span(window, PAGE), longest // PAGE) + rng.choice([1, 1, 2, 5, 40]),
        slots=slots,
        max_seqs=rng.choice([1, 2, 5, 16]),
        max_tokens=rng.choice([1, 3, 8, 64]),
        max_idle=rng.choice([None, 0, 3]),
        max_idle_states=rng.choice([None, 0, 3]),
        prefix_caching=rng.random() < 0.7,
        guesser=None if slots else rng.choice([None, rng]),
    )
    scheduler, expected, updates = world.scheduler, {}, rng.random() < 0.4
    for name in range(14):
        prompt = [rng.random() < 0.1 for _ in range(rng.randrange(1, longest))]
        new, n = rng.randint(1, longest - len(prompt)), rng.choice([1, 1, 2, 7])
        wanted = rng.choice([None, None, rng.randrange(len(prompt))])
        options = {"priority": rng.choice([0, 0, -1, 1]), "salt": rng.choice([None, None, "", "a"])}
        world.add(name, prompt, new, n, logits_from=wanted, **options)
        expected |= {(name, place): alone(prompt, new, place) for place in range(n)}
        for _ in range(rng.choice([0, 0, 1, 9])):
            if scheduler.has_work():
                world.step()
        if rng.random() < 0.15:
            victim = rng.randint(0, name)
            for toy in [toy for toy in scheduler.running + scheduler.waiting if toy.name == victim]:
                scheduler.remove(toy)
            expected = {
                key: value for key, value in expected.items() if key[0] != victim or key in world.done
            }
        if updates and rng.random() < 0.3:
            world.version += 1
            scheduler.invalidate(keep_running=rng.random() < 0.5)
        if rng.random() < 0.05:
            scheduler.clear_cache()
        check_invariants(scheduler)
    world.drain()
    assert world.done == expected
    if not updates and not scheduler.preemptions:
        assert max(world.fed.values()) == 1


@each_kind
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(("pages", "max_seqs"), [(100, 8), (100, 1), (5, 8)])
def test_a_group_prefills_once_however_little_room_there_is(pages, max_seqs, prefix_caching, kind):
    world = World(pages, max_seqs, prefix_caching=prefix_caching, **kind)
    world.add("group", [1] * 10, 6, n=20)
    world.drain()
    assert len(world.done) == 20
    assert world.fed == {("group", position): 1 for position in range(10)}


def test_requests_that_arrive_together_share_full_pages_in_their_first_step():
    world = World()
    toys = [world.add(name, [1] * 9 + [name], 2) for name in (0, 1)]
    world.step()
    assert world.plans[0].counts == [10, 2]
    assert toys[0].pages[:2] == toys[1].pages[:2]


@each_kind
@pytest.mark.parametrize(("salt", "cached"), [(None, 13), ("", 0), ("other", 0)])
def test_the_next_turn_finds_the_last_output_cached_under_the_same_salt(salt, cached, kind):
    world = World(**kind)
    world.add("first", [1] * 5, 9)
    world.drain()
    second = world.add("second", [*world.done["first", 0], 1], 1, salt=salt)
    world.drain()
    assert second.num_cached == cached


def test_each_wanted_position_is_scored_once_through_preemptions():
    world = World(pages=9, max_tokens=3)
    world.add("first", [0] * 3, 28)
    scored = world.add("scored", [1] * 22, 3, logits_from=5)
    world.drain()
    assert world.scheduler.preemptions
    assert scored.scored == list(range(5, 24))


def test_siblings_stay_adjacent():
    world = World(max_seqs=12)
    for name in range(3):
        world.add(name, [name] * 6, 5, n=4)
    world.drain()
    widest = max(world.plans, key=lambda plan: len(plan.sequences))
    assert [len(list(group)) for _, group in groupby(toy.name for toy in widest.sequences)] == [4, 4, 4]


def test_lower_priority_values_run_first():
    world = World(max_seqs=1)
    for name, priority in enumerate([0, 5, -1, 0]):
        world.add(name, [1], 2, priority=priority)
    world.drain()
    assert [name for name, _ in world.done] == [2, 0, 3, 1]


def test_a_large_pool_reuses_idle_pages_rather_than_touch_new_ones():
    world = World(pages=10_000, max_idle=6)
    for name in range(50):
        world.add(name, [name] * 9, 3)
        world.drain()
    assert max(page for _, page, _ in world.kv) < 6 + 3 + 1


def test_a_long_sequence_touches_only_a_windows_worth_of_window_pages():
    world = World(max_tokens=8, window=9)
    world.add("long", [1] * 100, 200)
    world.drain()
    # Three for the window, and three that stay cached at the prompt's end.
    assert len({page for store, page, _ in world.kv if store == "window_pages"}) == 6


@each_kind
def test_a_repeated_prompt_is_found_up_to_its_last_page_edge(kind):
    world = World(**kind)
    together = [world.add(name, [1] * 23, 30) for name in range(3)]
    world.drain()
    later = world.add("later", [1] * 23, 1)
    world.drain()
    assert [toy.num_cached for toy in (*together, later)] == [0, 20, 20, 20]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("kind", ["window", "state", "both"])
def test_a_shared_system_prompt_is_computed_twice_and_then_found(kind, together):
    world, toys = World(max_tokens=200, **KINDS[kind]), []
    for name in range(4):
        toys.append(world.add(name, [1] * 17 + [2 + name] * 20, 2))
        if not together:
            world.drain()
    world.drain()
    assert [toy.num_cached for toy in toys] == [0, 0, 16, 16]


def test_snapshots_are_bounded_and_the_one_in_use_stays():
    world = World(pages=1000, slots=1000, max_idle_states=5)
    for name in range(60):
        world.add(name, [name] * 2, 2)
        popular = world.add(("popular", name), [-1] * 4 + [name], 1)
        world.drain()
        assert popular.num_cached == (4 if name else 0)
    assert len(world.states) <= 5 + 2 * 2 + 2


def test_every_agent_of_a_full_batch_finds_its_last_turn():
    world = World(pages=1000, max_seqs=30, max_tokens=1000, slots=62, max_idle_states=2)
    histories = {name: [name] for name in range(30)}
    for turn in range(4):
        toys = {name: world.add((name, turn), so_far + [7] * 6, 2) for name, so_far in histories.items()}
        world.drain()
        assert [toy.num_cached for toy in toys.values()] == [len(one) - 1 for one in histories.values()]
        histories = {name: world.done[(name, turn), 0] for name in histories}


def test_parents_leave_slots_for_their_forks():
    world = World(slots=4)
    for name in range(6):
        world.add(name, [name] * 3, 5, n=4)
    world.drain()
    assert not world.scheduler.preemptions
