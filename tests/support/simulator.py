"""What the simulated GPU lacks. Its work is done when it is launched, so an event has nothing to wait for."""

import sys


class _Event:
    def record(self, stream):
        pass

    def synchronize(self):
        """The simulator has counted the copy before it as the sync."""


def complete():
    """Does nothing unless the simulator is loaded."""
    if fakegpu := sys.modules.get("fakegpu"):
        fakegpu.torch.cuda.Event = _Event
