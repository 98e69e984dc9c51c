"""Which tokens run in each step, and on which KV pages. Integers only: no model, clock or thread."""

from trueroll.scheduling.pages import PagePool
from trueroll.scheduling.scheduler import Plan, Scheduler, Sequence

__all__ = ["PagePool", "Plan", "Scheduler", "Sequence"]
