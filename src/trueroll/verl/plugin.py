"""Named in VERL_USE_EXTERNAL_MODULES, this adds `rollout.name=trueroll` and `actor.strategy=trueroll`.

It runs while verl is imported, and changes nothing for a job that sets neither.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from verl.experimental.agent_loop import AgentLoopWorker
from verl.workers.engine import EngineRegistry
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from trueroll.verl.actor import ExactEngine
from trueroll.verl.seeds import with_sample_ids
from trueroll.verl.settings import check_exact_actor


def _replica_class() -> type:
    from trueroll.verl.rollout import Replica

    return Replica


def _with_checked_config(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def checked_init(worker: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        check_exact_actor(config)
        init(worker, config, *args, **kwargs)

    return checked_init


RolloutReplicaRegistry.register("trueroll", _replica_class)
EngineRegistry.register(model_type="language_model", backend="trueroll")(ExactEngine)
# verl has no function that adds to this table.
_ROLLOUT_REGISTRY["trueroll", "async"] = "trueroll.verl.rollout.ServerAdapter"
# Nor has it a hook between its trainer and the agent loops.
AgentLoopWorker._run_agent_loop = with_sample_ids(AgentLoopWorker._run_agent_loop)
# A training engine is never shown the rollout's config. The worker that holds both of them is.
ActorRolloutRefWorker.__init__ = _with_checked_config(ActorRolloutRefWorker.__init__)
