"""Which tokens run in each step, on which KV pages and states. Integers only: no model, clock or thread."""

from trueroll.scheduling.pages import PagePool, SlotPool, WindowPool
from trueroll.scheduling.plan import Copy, Plan, Sequence
from trueroll.scheduling.scheduler import Scheduler

__all__ = ["Copy", "PagePool", "Plan", "Scheduler", "Sequence", "SlotPool", "WindowPool"]
