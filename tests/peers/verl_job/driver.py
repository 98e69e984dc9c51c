"""The calls that verl's trainer makes around a step. It imports nothing of trueroll: verl loads that."""

import asyncio
import json
import sys

import ray
from hydra import compose, initialize_config_module
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.replica import get_rollout_replica_class
from worker import Worker

old, new, prompt, params = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
SETTINGS = [
    f"model.path={old}",
    "rollout.name=trueroll",
    "rollout.dtype=int16",
    "rollout.tensor_model_parallel_size=1",
    "rollout.response_length=8",
    "rollout.enable_rollout_routing_replay=true",
    "rollout.full_determinism=true",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
]


def configured(*settings):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [f"++actor_rollout_ref.{each}" for each in (*SETTINGS, *settings)])


async def error_of(awaitable):
    try:
        await awaitable
    except Exception as error:
        return str(error)
    return "No error."


async def replica_with(setting):
    config = configured(setting).actor_rollout_ref
    get_rollout_replica_class("trueroll")(0, config.rollout, config.model)


async def main():
    config = configured()
    worker = RayClassWithInitArgs(ray.remote(Worker), config=config.actor_rollout_ref, role="rollout")
    workers = RayWorkerGroup(RayResourcePool([1], max_colocate_count=1), worker, device_name="cpu")
    workers.join()
    workers.init_model()
    servers = await LLMServerManager.create(config, worker_group=workers)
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
    print("FINDINGS" + json.dumps(found), flush=True)


ray.init(
    num_cpus=2,
    num_gpus=1,  # Ray only counts them.
    include_dashboard=False,
    object_store_memory=200 << 20,
    _node_ip_address="127.0.0.1",
)
try:
    asyncio.run(main())
finally:
    ray.shutdown()
