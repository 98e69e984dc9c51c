"""Small engines, and ways to compare and to interrupt them."""

import asyncio
import random
import threading

import numpy as np

from trueroll import Engine, SamplingParams

INT16_DEVICE = "cpu"  # pytest's --device sets it.


def device_for(dtype):
    """A GPU runs int16 only."""
    return INT16_DEVICE if dtype == "int16" else "cpu"


def small_engine(model, **flags):
    flags.setdefault("device", device_for(flags.get("dtype")))
    return Engine(model, **{"threads": 1, "skip_tokenizer_init": True, "speculative_tokens": 0} | flags)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 203), k=length)


def seeded(**settings):
    defaults = {"seed": 5, "max_tokens": 40, "top_k": 50, "top_p": 0.95, "ignore_eos": True}
    return SamplingParams(**defaults | settings)


def bits(sample):
    """All that must not depend on how a sample was computed. As bytes, which tell 0.0 from -0.0."""
    floats = np.array([*sample.logprobs, *sample.drawn_logprobs], np.float32).tobytes()
    return sample.token_ids, floats, sample.sampling_mask, sample.alternatives, sample.prompt_logprobs


def all_bits(samples):
    return [bits(sample) for sample in samples]


class Hold:
    """Stops the engine after the first step at which `when(stats)` is true, until its next command.

    Until then a GPU does not run ahead, so that the command finds exactly that many tokens.
    """

    def __init__(self, engine, when):
        self.reached = threading.Event()
        loop = engine.loop

        def after_step():
            if when(loop.stats()):
                loop.after_step = None
                vars(loop).pop("_may_run_ahead", None)
                self.reached.set()
                loop.wait_for_command()

        loop._may_run_ahead = lambda: False
        loop.after_step = after_step

    @classmethod
    def after_tokens(cls, engine, count):
        target = engine.stats().generated_tokens + count
        return cls(engine, lambda stats: stats.generated_tokens >= target)

    async def wait(self):
        assert await asyncio.to_thread(self.reached.wait, 60)


def load_weights(engine, weights, version=None, running="recompute"):
    """`update_weights`, to await."""
    return asyncio.to_thread(engine.update_weights, weights, version=version, running=running)


async def settled(engine):
    """The stats, once every earlier command has run."""
    await engine.abort([])
    return engine.stats()
