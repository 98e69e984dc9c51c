"""From a plan to the arrays that a forward pass reads."""

from array import array

import numpy as np

from trueroll.devices import Batch
from trueroll.devices.base import Ints
from trueroll.engine.group import SampleSequence
from trueroll.engine.scheduling import Plan, Pools


def batch_of(plan: Plan[SampleSequence], pools: Pools) -> Batch:
    starts, counts, outputs = (
        np.frombuffer(array("i", column), np.int32) for column in (plan.starts, plan.counts, plan.outputs)
    )
    token_ids = array("i")
    for at, (sequence, start, count) in enumerate(zip(plan.sequences, plan.starts, plan.counts, strict=True)):
        if count == 1:
            token_ids.append(sequence.tokens[start])
        else:
            token_ids += sequence.tokens[start : start + count]
            token_ids.extend(plan.drafts.get(at, ()))
    pages, window_pages, slots = _padded([sequence.pages for sequence in plan.sequences]), None, None
    if pools.windows:
        window_pages = _padded([sequence.window_pages for sequence in plan.sequences], pages.shape[1])
    if pools.slots:
        slots = np.array([sequence.slot for sequence in plan.sequences], np.int32)
    return Batch(np.frombuffer(token_ids, np.int32), starts, counts, outputs, pages, window_pages, slots)


def _padded(tables: "list[array[int]]", width: int = 0) -> Ints:
    widths = np.fromiter(map(len, tables), np.intp)
    pages = np.zeros((len(tables), widths.max(initial=width)), np.int32)
    pages[np.arange(pages.shape[1]) < widths[:, None]] = np.frombuffer(b"".join(tables), np.int32)
    return pages
