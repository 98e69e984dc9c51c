"""verl's two handles on an engine: the driver's replica, and the adapter in the worker that has weights."""

import os
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica
from verl.workers.rollout.utils import ensure_async_iterator

from trueroll.core import RequestError
from trueroll.core.params import refusal
from trueroll.engine.transfer.staging import Arrays
from trueroll.models.checkpoint import as_array
from trueroll.verl import settings
from trueroll.verl.server import EngineServer


def _server_name(replica_rank: int) -> str:
    return f"trueroll_server_{replica_rank}"


def _placement(worker: object) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()[get_platform().ray_resource_name()]


class Replica(RolloutReplica):
    """One engine, in a process of its own, on its worker's GPU."""

    def __init__(self, replica_rank: int, config: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
        model_config = omega_conf_to_dataclass(model_config)
        super().__init__(replica_rank, config, model_config, *args, **kwargs)
        if self.is_reward_model or self.is_teacher_model:
            raise RequestError("trueroll serves only verl's policy. Use vllm or sglang for other models.")
        settings.check_configs(self.config, model_config)

    async def launch_servers(self) -> None:
        (worker,) = self.workers
        node_id, gpus = await worker.__ray_call__.remote(_placement)
        platform = get_platform()
        # The worker has reserved the GPU. Ray would hide it from an actor that reserves none.
        env_vars = dict.fromkeys(platform.ray_noset_envvars(), "1")
        env_vars[platform.visible_devices_envvar()] = ",".join(gpus)
        options = settings.engine_options(self.config, platform.device_name)
        options.setdefault("trust_remote_code", self.model_config.trust_remote_code)
        name = _server_name(self.replica_rank) + self.name_suffix
        actor = ray.remote(EngineServer).options(
            name=name,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            runtime_env={"env_vars": env_vars},
            # Waiting requests hold a place each, and must not keep out the call that lets them go on.
            max_concurrency=1_000_000,
        )
        server = actor.remote(self.model_config.local_path, options, self.config, self.rollout_mode)
        await server.ready.remote()
        self.servers = [server]
        self._server_handle = server
        self._server_address = name  # The load balancer's key. There is no HTTP server.


class ServerAdapter(BaseRollout):
    """Sends the worker's tensors to its engine, through Ray's object store."""

    is_leader_rank = True  # A replica has one rank.

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        settings.check_configs(self.config, self.model_config)
        self.replica_rank = int(os.environ["RANK"]) if replica_rank == -1 else replica_rank

    @property
    def _server(self) -> Any:
        """It starts after the worker does."""
        return ray.get_actor(_server_name(self.replica_rank))

    async def resume(self, tags: list[str]) -> None:
        await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        global_steps: int | None = None,
        peft_config: Any = None,
        base_sync_done: bool = True,
    ) -> None:
        if wire_format != "named_tensors":
            raise refusal("wire_format", wire_format, "named_tensors: use a checkpoint engine without deltas")
        if peft_config is not None:
            raise refusal("model.lora.merge", False, "true, so that verl sends merged weights")
        server = self._server
        bucket_bytes = self.config.checkpoint_engine.update_weights_bucket_megabytes << 20
        await server.begin_update.remote(global_steps)
        bucket: Arrays = {}
        size = 0
        async for name, tensor in ensure_async_iterator(weights):
            bucket[name] = np.array(as_array(tensor))  # A copy: verl reuses the buffer.
            size += bucket[name].nbytes
            if size >= bucket_bytes:
                await server.add_bucket.remote(bucket)
                bucket, size = {}, 0
        await server.add_bucket.remote(bucket)
        await server.commit_update.remote()
