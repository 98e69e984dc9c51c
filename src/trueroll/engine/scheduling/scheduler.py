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

A device that works by itself gets its next plan before the drawn tokens are known:

    scheduler.commit(plan)
    next_plan = scheduler.plan_ahead(drawn, ending, use)
    ...  # Wait for the tokens, and append them.
    scheduler.finish(sequence, is_fed_ahead)  # For each that has ended.

No load can livelock: the first running sequence is never preempted, and gets a token in every step in which
it is not `blocked`.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterator
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from trueroll.engine.scheduling.memory import CacheManager
from trueroll.engine.scheduling.pages import PagePool, Pools
from trueroll.engine.scheduling.plan import Copy, Plan, S

T = TypeVar("T")
_order = attrgetter("order")


class Scheduler(Generic[S]):
    """Each pool must hold what the longest sequence needs and one more, for a parent that waits to fork."""

    def __init__(self, pools: Pools, max_seqs: int, max_tokens: int, prefix_caching: bool) -> None:
        self.pools = pools
        self.running: list[S] = []  # Both are sorted by order.
        self.waiting: list[S] = []  # Of these, only a parent whose prompt is computed holds pages.
        self.preemptions = 0
        self._memory = CacheManager(pools, prefix_caching)
        self._max_running = min(max_seqs, max_tokens)  # So that every running sequence runs in every step.
        self._max_tokens = max_tokens
        self._page_size = pools.pages.page_size
        self._arrivals = count()

    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: S) -> None:
        sequence.order = sequence.order._replace(arrival=next(self._arrivals))
        insort(self.waiting, sequence, key=_order)

    def remove(self, sequence: S) -> None:
        """Its full pages stay in the prefix cache. Its part in a plan that was made ahead is ignored."""
        self._unlist(sequence)
        self._memory.release(sequence)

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

    def plan_ahead(self, drawn: list[S], ending: Collection[S], use: Callable[[Plan[S]], T]) -> T | None:
        """Plan while a token for each of `drawn` is still on the device. Those `ending` draw their last.

        Until `use` returns, the others' tokens end with their places in `drawn`, as negative indices. It
        plans nothing if it would have to preempt, since a sequence accepts its token with its KV in place.
        """
        for sequence in ending:
            sequence.blocked = True
        for index, sequence in enumerate(drawn, -len(drawn)):
            if not sequence.blocked:
                sequence.tokens.append(index)
        try:
            has_room = all(len(needy) <= pool.available for pool, needy, _ in self._growth())
            return use(self.plan()) if has_room else None
        finally:
            for sequence in drawn:
                if not sequence.blocked:
                    sequence.tokens.pop()

    def speculate(self, plan: Plan[S], at: int, draft: "array[int]") -> int:
        """Let a decoding sequence also feed as much of `draft` as spare pages hold. Returns how much."""
        assert not self.pools.slots, "a state cannot take back a wrong guess"
        draft = draft[: self._max_tokens - sum(plan.counts)]
        draft = draft[: self._memory.reserve_drafts(plan.sequences[at], len(draft), self.running)]
        if draft:
            plan.drafts[at] = draft
            plan.counts[at] += len(draft)
            plan.outputs[at] += len(draft)
        return len(draft)

    def commit(self, plan: Plan[S], finished: Collection[S] = ()) -> list[Copy]:
        """The plan has run, and each accepted token has been appended to its sequence.

        Returns the snapshots of states that it has put in the prefix cache. Copy them before anything runs.
        """
        ends = [start + fed for start, fed in zip(plan.starts, plan.counts, strict=True)]
        for at in plan.drafts:  # The KV of a wrong draft token, and of all after it, will be written again.
            ends[at] = len(plan.sequences[at].tokens) - 1
        for sequence, end in zip(plan.sequences, ends, strict=True):
            if not sequence.pages:  # It was removed after the plan was made.
                continue
            sequence.num_computed = end
            if end > sequence.logits_from:
                sequence.logits_from = end
            if sequence.pending_forks and end == len(sequence.tokens):
                self._unlist(sequence)
                insort(self.waiting, sequence, key=_order)
        self._memory.slide_windows(plan)
        snapshots = self._memory.prefixes.take_snapshots(plan.sequences)
        for sequence in finished:
            self.finish(sequence)
        return snapshots

    def finish(self, sequence: S, is_fed_ahead: bool = False) -> None:
        """Remove it, and leave what it has computed for its conversation's next turn.

        If a plan that was made ahead feeds its last token, a linear-attention state has moved past that too.
        """
        if is_fed_ahead and self.pools.slots:
            sequence.num_computed += 1
        if sequence.pages and sequence.num_computed <= len(sequence.tokens):  # A failed draw left no token.
            if (full_pages := sequence.num_computed // self._page_size) > sequence.num_published:
                self._memory.prefixes.publish_planned(sequence, full_pages)
            self._memory.prefixes.publish_end(sequence)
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
            self.clear_cache()

    def clear_cache(self) -> None:
        for pool in filter(None, self.pools):
            pool.clear_cache()

    # The three parts of a plan.

    def _grow_running(self) -> None:
        """Give each running sequence the pages for its next token, preempting others if need be."""
        for pool, needy, table_of in self._growth():
            for sequence in needy:
                self._grow(sequence, pool, table_of(sequence))

    def _growth(self) -> Iterator[tuple[PagePool, list[S], Callable[[S], "array[int]"]]]:
        """For each pool: the running sequences that need another of its pages, and their tables."""
        size = self._page_size
        needy = [seq for seq in self.running if len(seq.tokens) > len(seq.pages) * size]
        yield self.pools.pages, needy, attrgetter("pages")
        if windows := self.pools.windows:
            needy = [seq for seq in self.running if seq.num_computed == len(seq.window_pages) * size]
            yield windows, needy, attrgetter("window_pages")

    def _feed(self, plan: Plan[S], sequences: list[S], token_budget: int) -> None:
        """Each gets one token, and what is left of the budget goes to prefills, in order."""
        spare, size = token_budget - len(sequences), self._page_size
        plan.sequences += sequences
        for sequence in sequences:
            start = sequence.num_computed
            end = len(sequence.tokens)
            if end > start + 1:
                end = self._memory.reserve_chunk(sequence, min(end, start + 1 + spare))
                spare -= end - start - 1
            plan.starts.append(start)
            plan.counts.append(end - start)
            plan.outputs.append(end - sequence.logits_from if end > sequence.logits_from else 0)
            if end // size > sequence.num_published:
                known = end - (sequence.tokens[end - 1] < 0)  # A page's key needs all of its tokens.
                self._memory.prefixes.publish_planned(sequence, known // size)

    def _start_waiting(self, plan: Plan[S], token_budget: int) -> None:
        while self.waiting and len(self.running) < self._max_running:
            head = self.waiting[0]
            if head.pages and self._memory.can_fork(head, self.running):
                self._fork_next(plan, head)
            elif not head.pages and token_budget and self._memory.admit(head, self.running, plan.copies):
                insort(self.running, self.waiting.pop(0), key=_order)
                self._feed(plan, [head], token_budget)
                token_budget -= plan.counts[-1]
            elif self.running:
                break
            else:  # Nothing runs, so it is waiting parents that hold the pages.
                self.preempt(self._waiting_parents()[-1])

    # Forks and preemption.

    def _grow(self, sequence: S, pool: PagePool, table: "array[int]") -> None:
        while sequence.pages and not pool.available:
            self.preempt(self._choose_victim())
        if sequence.pages:  # Else it has been a victim itself.
            table.append(pool.allocate())

    def _fork_next(self, plan: Plan[S], parent: S) -> None:
        """Start the next sample of a group whose prompt is computed."""
        if parent.pending_forks:
            index = parent.order.index_in_group - parent.pending_forks
            parent.pending_forks -= 1
            sample = parent.fork(index)
            sample.order = parent.order._replace(index_in_group=index)
            sample.num_computed = sample.logits_from = parent.num_computed
            sample.num_cached, sample.num_published = parent.num_cached, parent.num_published
            sample.page_keys, sample.images = parent.page_keys[:], parent.images
            self._memory.fork(parent, sample, plan.copies)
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
