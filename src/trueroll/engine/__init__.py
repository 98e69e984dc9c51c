"""The embedded engine. A request goes from engine.py (admission) through loop.py (the thread) to step.py."""

from trueroll.engine.engine import Engine
