"""Seeds under verl's `full_determinism`: a prompt's samples differ, and a second run repeats them."""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from typing import Any

_AgentLoopRunner = Callable[..., Awaitable[Any]]


class Seeds:
    """A request's seed comes from `rollout.seed`, the weights' version, its id and its prompt.

    Requests that agree in all four are numbered as they arrive, so that they never share a seed.
    """

    def __init__(self, run_seed: int) -> None:
        self._run_seed = run_seed
        self._version: str | None = None
        self._arrivals = Counter[int]()

    def next(self, version: str, request_id: str, prompt_ids: Sequence[int]) -> int:
        if version != self._version:
            self._version = version
            self._arrivals.clear()
        key = _hash(self._run_seed, version, request_id, prompt_ids)
        self._arrivals[key] += 1
        return _hash(key, self._arrivals[key])


def with_sample_ids(run_agent_loop: _AgentLoopRunner) -> _AgentLoopRunner:
    """Wraps `AgentLoopWorker._run_agent_loop`, so that each sample's requests have an id of their own.

    verl's agent loops name a request `det-{priority}`. Its default trainer gives no priority, so every
    request is `det-0`. All would go to one replica, and a sample's seed would depend on when it arrived.
    """

    @wraps(run_agent_loop)
    async def run(worker: Any, sampling_params: Any, trajectory: dict[str, Any], **row: Any) -> Any:
        rollout = worker.config.actor_rollout_ref.rollout
        if rollout.name == "trueroll" and rollout.full_determinism and "session_id" in row:
            place = (str(trajectory[name]) for name in ("step", "validate", "sample_index"))
            row.setdefault("priority", _hash(*place, row["session_id"]))
        return await run_agent_loop(worker, sampling_params, trajectory, **row)

    return run


def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:7])
