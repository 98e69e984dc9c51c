"""What the simulated GPU lacks. Its work is done when it is launched, so an event has nothing to wait for."""

import sys
import threading


class _Event:
    def record(self, stream):
        pass

    def synchronize(self):
        """The simulator has counted the copy before it as the sync."""


def complete():
    """Does nothing unless the simulator is loaded."""
    if fakegpu := sys.modules.get("fakegpu"):
        fakegpu.torch.cuda.Event = _Event
        fakegpu.ptx.Kernel.run = _one_at_a_time(fakegpu.ptx.Kernel.run)


def _one_at_a_time(run):
    """As on one stream. The simulator's state is global, and an update packs while the engine steps."""
    lock = threading.Lock()

    def locked(*arguments):
        with lock:
            return run(*arguments)

    return locked
