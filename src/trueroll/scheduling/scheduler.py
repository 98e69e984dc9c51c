"""Continuous batching. Prefill, decode and scoring are one thing: tokens whose KV is not computed yet.

    plan = scheduler.plan()
    ...  # Copy pages, run the model, append the drawn tokens to their sequences.
    scheduler.commit(plan, finished)

A group of n samples starts as one sequence, the parent. With n = 3, a prompt of 10 tokens and pages of 4:

    step 1   The parent prefills into pages [a b c], and goes back to the queue, holding them.
    step 2   Two forks leave it, with [a b d] and [a b e]: full pages are shared, and c is copied. The parent
             goes last, as the third sample. All three draw from the parent's last output, and feed nothing.
    step 3   Each feeds the token that it drew.

Where room is short, the forks leave over several steps, and the prompt is still computed only once.

No load can livelock: the first running sequence is never preempted, and gets a token in every step in which
it is not `blocked`.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter
from typing import Generic, NamedTuple, Self, TypeVar

from trueroll.scheduling.pages import PagePool, page_key, root_key


class Order(NamedTuple):
    """The lowest runs first. A group's samples are adjacent, so that attention reads their prompt once."""

    priority: int
    arrival: int
    index_in_group: int


class Sequence:
    """One sample's tokens and pages."""

    def __init__(
        self,
        tokens: Iterable[int],
        *,
        logits_from: int | None = None,
        pending_forks: int = 0,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> None:
        self.tokens = array("i", tokens)
        self.num_computed = 0  # Tokens whose KV is in `pages`.
        self.num_cached: int | None = None  # Tokens that the prefix cache served at the first admission.
        # The first position whose logits are still needed. The prefix cache holds KV and no logits, so it
        # may serve only the positions before this one.
        self.logits_from = len(self.tokens) - 1 if logits_from is None else logits_from
        self.pending_forks = pending_forks
        self.order = Order(priority, 0, pending_forks)
        self.pages = array("i")
        self.page_keys = [root_key(cache_salt)]  # page_keys[i + 1] names page i.
        self.num_published = 0  # Pages offered to the prefix cache so far.
        self.has_stale_kv = False  # Computed by earlier weights. It must never enter the prefix cache.
        self.blocked = False  # Keeps its pages and sits out steps: its next token cannot be drawn yet.

    def fork(self, index_in_group: int) -> Self:
        """A sequence with the same tokens. The scheduler gives it its order and pages."""
        return type(self)(self.tokens)


S = TypeVar("S", bound=Sequence)
K = TypeVar("K", bound=Hashable)
_order = attrgetter("order")


@dataclass(slots=True)
class Plan(Generic[S]):
    """Sequence i feeds `counts[i]` tokens from `starts[i]`, and the last `outputs[i]` of them need logits."""

    sequences: list[S] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    # These feed nothing: they draw their first token from the last output of their group's parent.
    forked: list[S] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) pages, before the model runs.
    # By i: guesses at the next tokens, which are fed last and are counted in counts[i] and outputs[i].
    drafts: dict[int, "array[int]"] = field(default_factory=dict)

    def split(self, key: Callable[[S], K]) -> "dict[K, Plan[S]]":
        """A plan for each set of weights, to be run and committed in this order. The first copies for all."""
        keys = dict.fromkeys(map(key, chain(self.sequences, self.forked)))
        if len(keys) == 1:
            return dict.fromkeys(keys, self)
        parts: dict[K, Plan[S]] = {one: Plan() for one in keys}
        next(iter(parts.values())).copies = self.copies
        for at, sequence in enumerate(self.sequences):
            part = parts[key(sequence)]
            if at in self.drafts:
                part.drafts[len(part.sequences)] = self.drafts[at]
            part.sequences.append(sequence)
            part.starts.append(self.starts[at])
            part.counts.append(self.counts[at])
            part.outputs.append(self.outputs[at])
        for sequence in self.forked:
            parts[key(sequence)].forked.append(sequence)
        return parts


class Scheduler(Generic[S]):
    """The pool must hold the longest sequence and one page more, for a parent's partial page."""

    def __init__(
        self, pool: PagePool, *, max_seqs: int, max_tokens: int, prefix_caching: bool = True
    ) -> None:
        self.pool = pool
        self.running: list[S] = []  # Both are sorted by order.
        self.waiting: list[S] = []  # Of these, only a parent whose prompt is computed holds pages.
        self.preemptions = 0
        self._max_running = min(max_seqs, max_tokens)  # So that every running sequence runs in every step.
        self._max_tokens = max_tokens
        self._prefix_caching = prefix_caching
        self._page_size = pool.page_size
        self._arrivals = count()

    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: S) -> None:
        sequence.order = sequence.order._replace(arrival=next(self._arrivals))
        insort(self.waiting, sequence, key=_order)

    def remove(self, sequence: S) -> None:
        """Between steps only. Its full pages stay in the prefix cache."""
        self._unlist(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = array("i")
        sequence.num_computed = sequence.num_published = 0
        sequence.has_stale_kv = False

    def preempt(self, sequence: S) -> None:
        """It gives up its pages, and will compute its KV again."""
        self.preemptions += 1
        self._requeue(sequence)

    def plan(self) -> Plan[S]:
        plan: Plan[S] = Plan()
        self._grow_running()
        self._feed(plan, [sequence for sequence in self.running if not sequence.blocked], self._max_tokens)
        self._start_waiting(plan, self._max_tokens - sum(plan.counts))
        return plan

    def speculate(self, plan: Plan[S], at: int, draft: "array[int]") -> int:
        """Let a decoding sequence also feed as much of `draft` as spare pages hold. Returns how much."""
        sequence = plan.sequences[at]
        if self._free_slots(sequence) < len(draft) and self._has_room(1):
            sequence.pages.append(self.pool.allocate())
        draft = draft[: min(self._free_slots(sequence), self._max_tokens - sum(plan.counts))]
        if draft:
            plan.drafts[at] = draft
            plan.counts[at] += len(draft)
            plan.outputs[at] += len(draft)
        return len(draft)

    def commit(self, plan: Plan[S], finished: Collection[S] = ()) -> None:
        """The plan has run, and each accepted token has been appended to its sequence."""
        ends = [start + fed for start, fed in zip(plan.starts, plan.counts, strict=True)]
        for at in plan.drafts:  # The KV of a wrong draft token, and of all after it, will be written again.
            ends[at] = len(plan.sequences[at].tokens) - 1
        for sequence, end in zip(plan.sequences, ends, strict=True):
            sequence.num_computed = end
            if end > sequence.logits_from:
                sequence.logits_from = end
            if sequence.pending_forks and end == len(sequence.tokens):
                self._unlist(sequence)
                insort(self.waiting, sequence, key=_order)
        for sequence in finished:
            self._publish_last_page(sequence)
            self.remove(sequence)

    def invalidate(self, *, keep_running: bool = False, only: Callable[[S], bool] | None = None) -> None:
        """The weights have changed. With `keep_running`, sequences that are decoding go on from old KV.

        If they have changed for some sequences `only`, the prefix cache stays: give those new root keys.
        """
        for sequence in filter(only, [*self.running, *self._waiting_parents()]):
            is_decoding = sequence.num_computed == len(sequence.tokens) - 1 and not sequence.pending_forks
            if keep_running and is_decoding:
                sequence.has_stale_kv = True
            else:
                self._requeue(sequence)
        if only is None:
            self.pool.clear_cache()

    def check_invariants(self) -> None:
        everyone = self.running + self.waiting
        self.pool.check_invariants(chain.from_iterable(sequence.pages for sequence in everyone))
        assert len(self.running) <= self._max_running
        assert self.running == sorted(self.running, key=_order)
        assert self.waiting == sorted(self.waiting, key=_order)
        assert all(sequence.num_computed <= len(sequence.pages) * self._page_size for sequence in everyone)
        assert all(parent.num_computed == len(parent.tokens) for parent in self._waiting_parents())

    # The three parts of a plan.

    def _grow_running(self) -> None:
        """Give a page to each running sequence whose last token has none, preempting others if need be."""
        size = self._page_size
        for sequence in [one for one in self.running if len(one.tokens) > len(one.pages) * size]:
            while sequence.pages and not self.pool.available:
                self.preempt(self._choose_victim())
            if sequence.pages:  # Else it has been a victim itself.
                sequence.pages.append(self.pool.allocate())

    def _feed(self, plan: Plan[S], sequences: list[S], token_budget: int) -> None:
        """Each gets one token, and what is left of the budget goes to prefills, in order."""
        spare, size = token_budget - len(sequences), self._page_size
        plan.sequences += sequences
        for sequence in sequences:
            start = sequence.num_computed
            end = len(sequence.tokens)
            if end > start + 1:
                end = min(end, start + 1 + spare)
                spare -= end - start - 1
            plan.starts.append(start)
            plan.counts.append(end - start)
            plan.outputs.append(end - sequence.logits_from if end > sequence.logits_from else 0)
            if end // size > sequence.num_published:
                self._publish(sequence, end // size)

    def _start_waiting(self, plan: Plan[S], token_budget: int) -> None:
        while self.waiting and len(self.running) < self._max_running:
            head = self.waiting[0]
            if head.pages and self._has_room(1):
                self._fork_next(plan, head)
            elif not head.pages and token_budget and self._admit(plan, head):
                self._feed(plan, [head], token_budget)
                token_budget -= plan.counts[-1]
            elif self.running:
                break
            else:  # Nothing runs, so it is waiting parents that hold the pages.
                self.preempt(self._waiting_parents()[-1])

    # Pages.

    def _free_slots(self, sequence: S) -> int:
        return len(sequence.pages) * self._page_size - len(sequence.tokens)

    def _has_room(self, pages: int) -> bool:
        """Leaves each running sequence a page to grow into, lest a newcomer be preempted at once."""
        return pages + len(self.running) <= self.pool.available

    def _admit(self, plan: Plan[S], sequence: S) -> bool:
        """Give the head of the queue pages for all of its tokens, if there is room."""
        cached = self._cached_pages(sequence)
        num_new = -(-len(sequence.tokens) // self._page_size) - len(cached)
        if not self._has_room(num_new + self.pool.count_idle(cached)):
            return False
        self.pool.share(cached)
        partial_page, partial_tokens = self._cached_partial_page(sequence, len(cached))
        sequence.pages = cached + array("i", (self.pool.allocate() for _ in range(num_new)))
        sequence.num_published = len(cached)
        sequence.num_computed = len(cached) * self._page_size + partial_tokens
        if partial_tokens:  # That page may be evicted meanwhile, but nothing writes to it before this copy.
            plan.copies.append((partial_page, sequence.pages[len(cached)]))
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        insort(self.running, self.waiting.pop(0), key=_order)
        return True

    def _fork_next(self, plan: Plan[S], parent: S) -> None:
        """Start the next sample of a group whose prompt is computed."""
        if parent.pending_forks:
            index = parent.order.index_in_group - parent.pending_forks
            parent.pending_forks -= 1
            sample = parent.fork(index)
            sample.order = parent.order._replace(index_in_group=index)
            sample.num_computed = sample.logits_from = parent.num_computed
            sample.num_cached, sample.num_published = parent.num_cached, parent.num_published
            sample.page_keys = parent.page_keys[:]
            full_pages, partial_tokens = divmod(parent.num_computed, self._page_size)
            sample.pages = parent.pages[:full_pages]
            self.pool.share(sample.pages)
            sample.pages.append(self.pool.allocate())
            if partial_tokens:
                plan.copies.append((parent.pages[-1], sample.pages[-1]))
        else:
            sample = self.waiting.pop(0)  # The parent itself.
        insort(self.running, sample, key=_order)
        plan.forked.append(sample)

    def _choose_victim(self) -> S:
        """Of the sequences that hold pages, the last in order."""
        parents = self._waiting_parents()
        if len(self.running) == 1:
            return parents[-1]
        last = self.running[-1]
        # A parent outlasts its own forks: to drop it would free one page and cost a prefill.
        if parents and parents[-1].order > last.order and parents[-1].order.arrival != last.order.arrival:
            return parents[-1]
        return last

    def _waiting_parents(self) -> list[S]:
        return [sequence for sequence in self.waiting if sequence.pages]

    def _requeue(self, sequence: S) -> None:
        self.remove(sequence)
        # A parent has had its last logits, but its forks will need them again.
        sequence.logits_from = min(sequence.logits_from, len(sequence.tokens) - 1)
        insort(self.waiting, sequence, key=_order)

    def _unlist(self, sequence: S) -> None:
        for queue in (self.running, self.waiting):
            at = bisect_left(queue, sequence.order, key=_order)
            if at < len(queue) and queue[at] is sequence:
                del queue[at]

    # The prefix cache.

    def _cached_pages(self, sequence: S) -> "array[int]":
        pages = array("i")
        if self._prefix_caching:
            for number in range(sequence.logits_from // self._page_size):
                if (page := self.pool.find(self._page_key(sequence, number))) is None:
                    break
                pages.append(page)
        return pages

    def _cached_partial_page(self, sequence: S, number: int) -> tuple[int, int]:
        """The longest cached beginning of its page `number`: a page to copy, and how many tokens it holds."""
        start = number * self._page_size
        longest = min(self._page_size - 1, sequence.logits_from - start) if self._prefix_caching else 0
        for length in range(longest, self._page_size // 4 - 1, -1):
            key = page_key(sequence.page_keys[number], sequence.tokens[start : start + length])
            if (page := self.pool.find(key)) is not None:
                return page, length
        return 0, 0

    def _publish_last_page(self, sequence: S) -> None:
        """For a conversation's next turn. Under a quarter of a page is not worth a page of memory."""
        number, length = divmod(sequence.num_computed, self._page_size)
        if self._prefix_caching and not sequence.has_stale_kv and length >= max(self._page_size // 4, 1):
            previous = self._page_key(sequence, number - 1)
            tokens = sequence.tokens[number * self._page_size : sequence.num_computed]
            self.pool.publish(page_key(previous, tokens), sequence.pages[number])

    def _publish(self, sequence: S, full_pages: int) -> None:
        """Already when planned: each layer stores the whole step's KV before any of it is read."""
        if self._prefix_caching and not sequence.has_stale_kv:
            for number in range(sequence.num_published, full_pages):
                self.pool.publish(self._page_key(sequence, number), sequence.pages[number])
        sequence.num_published = full_pages

    def _page_key(self, sequence: S, number: int) -> bytes:
        keys, size = sequence.page_keys, self._page_size
        if number + 1 == len(keys):
            keys.append(page_key(keys[-1], sequence.tokens[number * size : (number + 1) * size]))
        return keys[number + 1]
