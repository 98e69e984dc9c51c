"""Which tokens run in each step, on which KV pages and states. Integers only: no model, clock or thread."""

from trueroll.engine.scheduling.pages import PagePool, Pools, SlotPool, WindowPool
from trueroll.engine.scheduling.plan import Copy, Plan, Sequence
from trueroll.engine.scheduling.scheduler import Scheduler
