"""A trainer's side of benchmarks/rl_step.py: it takes a step for each line of input, and reports on it."""

import json
import os
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

TOP_K, TOP_P, LEARNING_RATE = 50, 0.95, 1e-6


class Turns:
    def __init__(self):
        self.replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # Trainers print.

    def begin(self):
        if not sys.stdin.readline():
            sys.exit()
        self.seconds, self.started = Counter(), time.perf_counter()

    @contextmanager
    def timed(self, part):
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started

    def end(self):
        self.seconds["step"] = time.perf_counter() - self.started
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        print(json.dumps({"seconds": self.seconds, "peak": peak}), file=self.replies)
