"""The calls that verl's trainer makes around a step. It imports nothing of trueroll: verl loads that."""

import asyncio
import json
import os
import sys
from unittest.mock import patch

from job import configured, run, start
from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.rollout.replica import get_rollout_replica_class
from worker import Worker

old, new, prompt, params = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
SETTINGS = [
    "rollout.enable_rollout_routing_replay=true",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
]
INEXACT = [
    "rollout.name=vllm",
    "rollout.top_k=50",
    "rollout.top_p=0.9",
    "rollout.temperature=0",
    "rollout.logprobs_mode=raw_logits",
    "rollout.dtype=float16",
    "rollout.engine_kwargs.trueroll.dtype=bfloat16",
    "model.use_fused_kernels=true",
    "model.use_liger=true",
    "model.enable_activation_offload=true",
    "actor.ulysses_sequence_parallel_size=2",
    "ref.fsdp_config.ulysses_sequence_parallel_size=2",
    "actor.fsdp_config.offload_policy=true",
    "actor.fsdp_config.qat.enable=true",
]


async def error_of(awaitable):
    try:
        await awaitable
    except Exception as error:
        return str(error)
    return "No error."


async def replica_with(setting):
    config = configured(old, setting).actor_rollout_ref
    get_rollout_replica_class("trueroll")(0, config.rollout, config.model)


async def worker_with(*settings):
    with patch.dict(os.environ, WORLD_SIZE="1", RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"):
        Worker(configured(old, *settings).actor_rollout_ref, role="actor_rollout_ref")


async def main():
    config = configured(old, *SETTINGS)
    workers, servers = await start(config)
    sync = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    manager, client = CheckpointEngineManager(sync, workers, servers.get_replicas()), servers.get_client()

    async def sample(name="a", images=None, **changes):
        given = params | {"logprobs": True} | changes
        output = await client.generate(name, prompt_ids=prompt, sampling_params=given, image_data=images)
        experts = None if output.routed_experts is None else output.routed_experts.tolist()
        return {
            "bits": [output.token_ids, output.log_probs, experts],
            "stop": output.stop_reason,
            "step": output.extra_fields["global_steps"],
        }

    found = {"before": await sample()}
    workers.hold(new, leave_out=1)
    found["incomplete"] = await error_of(manager.update_weights(6))
    found["kept"] = await sample()
    await manager.sleep_replicas()
    workers.hold(new)
    await manager.update_weights(7)
    found["after"] = await sample()
    found["unseeded"] = [await sample(name, seed=None) for name in "aab"]

    running = asyncio.create_task(sample(max_tokens=30_000, ignore_eos=True))
    while not running.done():  # It may not have arrived yet.
        await manager.resume_generation_replicas()
        await asyncio.sleep(0.2)
        await manager.abort_replicas()
        await asyncio.wait([running], timeout=1)
    found["aborted"] = await running
    await manager.abort_replicas(reject_request=True)
    found["rejected"] = await sample()
    await manager.abort_replicas()
    held = asyncio.create_task(sample())
    await asyncio.sleep(0.5)
    await manager.release_kv_cache_replicas()
    await manager.resume_kv_cache_replicas()
    found["was_held"] = not held.done()
    await manager.resume_generation_replicas()
    found["held"] = await held

    found["refused"] = {
        "bad_words": await error_of(sample(bad_words=["no"])),
        "image_data": await error_of(sample(images=["a picture"])),
        "tensor_model_parallel_size": await error_of(replica_with("rollout.tensor_model_parallel_size=2")),
        "lora.merge": await error_of(replica_with("model.lora_rank=8")),
        "rms_norm_eps": await error_of(replica_with("model.override_config.rms_norm_eps=0.1")),
    }
    found["refused_by_exact_actor"] = {
        setting: await error_of(worker_with("actor.strategy=trueroll", setting)) for setting in INEXACT
    }
    found["refused_by_stock_actor"] = [await error_of(worker_with(setting)) for setting in INEXACT]
    engines = (EngineRegistry.get_engine_cls("language_model", name) for name in ("fsdp", "fsdp2"))
    found["stock_engines"] = [engine.__name__ for engine in engines]
    return found


run(main)
