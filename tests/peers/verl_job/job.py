"""A verl job on one CPU worker, with only those settings changed that the plugin or a test needs."""

import asyncio
import json

import ray
from hydra import compose, initialize_config_module
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.rollout.llm_server import LLMServerManager
from worker import Worker

SETTINGS = [
    "rollout.name=trueroll",
    "rollout.tensor_model_parallel_size=1",
    "rollout.response_length=8",
    "rollout.full_determinism=true",
]


def configured(model, *settings):
    settings = (f"model.path={model}", *SETTINGS, *settings)
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [f"++actor_rollout_ref.{setting}" for setting in settings])


async def start(config):
    worker = RayClassWithInitArgs(ray.remote(Worker), config=config.actor_rollout_ref, role="rollout")
    workers = RayWorkerGroup(RayResourcePool([1], max_colocate_count=1), worker, device_name="cpu")
    workers.join()
    workers.init_model()
    return workers, await LLMServerManager.create(config, worker_group=workers)


def run(main):
    """Prints what `main` finds."""
    ray.init(
        num_cpus=4,  # Ray only counts these.
        num_gpus=1,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
    )
    try:
        print("FINDINGS" + json.dumps(asyncio.run(main())), flush=True)
    finally:
        ray.shutdown()
