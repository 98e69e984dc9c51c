"""Named in VERL_USE_EXTERNAL_MODULES, this adds `rollout.name=trueroll`. It runs while verl is imported."""

from verl.experimental.agent_loop import AgentLoopWorker
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from trueroll.verl.seeds import with_sample_ids


def _replica_class() -> type:
    from trueroll.verl.rollout import Replica

    return Replica


RolloutReplicaRegistry.register("trueroll", _replica_class)
# verl has no function that adds to this table.
_ROLLOUT_REGISTRY["trueroll", "async"] = "trueroll.verl.rollout.ServerAdapter"
# Nor has it a hook between its trainer and the agent loops.
AgentLoopWorker._run_agent_loop = with_sample_ids(AgentLoopWorker._run_agent_loop)
