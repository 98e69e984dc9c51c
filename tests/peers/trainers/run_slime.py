"""slime's external engines, as Ray actors; its /generate client; and its update over a group."""

import asyncio
import sys
from argparse import Namespace
from importlib import import_module
from urllib.parse import urlparse

import stand_ins
from stand_ins import LENGTH, PROMPT, SEED


def set_up():
    sys.path.append(str(stand_ins.SOURCES / "slime"))
    stand_ins.sglang()
    stand_ins.stub("megatron", "slime.backends.megatron_utils.megatron_to_hf")
    stand_ins.skip_init("slime.backends.megatron_utils")
    accelerator = import_module("slime.utils.accelerator")
    accelerator.weight_update_backend, accelerator.resolve_visible_device_id = lambda: "gloo", int


def arguments(url, folder):
    return Namespace(
        rollout_external=True,
        rollout_external_engine_addrs=[url],
        hf_checkpoint=folder,
        seed=1,
        num_gpus_per_node=8,
        rollout_num_gpus_per_engine=1,
        update_weight_buffer_size=20_000,
        sglang_server_concurrency=4,
        rollout_temperature=1.0,
        rollout_top_p=0.9,
        rollout_top_k=-1,
        rollout_max_response_len=LENGTH,
        **dict.fromkeys(["sglang_dp_size", "sglang_pp_size", "sglang_ep_size"], 1),
        **dict.fromkeys(["rollout_stop", "rollout_stop_token_ids", "sglang_speculative_algorithm"]),
        **dict.fromkeys(["offload_rollout", "use_rollout_routing_replay", "fp16", "ci_test"], False),
        **dict.fromkeys(["use_distributed_post", "rollout_skip_special_tokens"], False),
    )


async def main(url, fresh_url, old_folder, new_folder):
    set_up()
    stand_ins.start_ray("run_slime.set_up")
    stand_ins.one_rank()
    ray, args = import_module("ray"), arguments(url, new_folder)
    external = import_module("slime.backends.sglang_utils.external")
    rollout = import_module("slime.rollout.sglang_rollout")
    update = import_module("slime.backends.megatron_utils.update_weight.update_weight_from_distributed")

    async def sample(url):
        args.sglang_router_ip, args.sglang_router_port = "127.0.0.1", urlparse(url).port
        params = rollout.GenerateState(args).sampling_params | {"sampling_seed": SEED}
        done = await rollout.generate(args, rollout.Sample(tokens=list(PROMPT)), params)
        return done.tokens[len(PROMPT) :], done.rollout_log_probs

    external.apply_external_engine_info_to_args(args)
    router = "127.0.0.1", urlparse(url).port
    servers, started = external.start_external_rollout_servers(args, start_router=lambda *_, **__: router)
    ray.get(started)
    (engine,) = servers["default"].engines
    import_module("slime.utils.http_utils").init_http_client(args)
    import_module("slime.utils.distributed_utils").init_gloo_group()
    before = await sample(url)

    # Megatron's part: one rank, whose parameters already have Hugging Face's names.
    for name in ("data_parallel_rank", "tensor_model_parallel_rank", "pipeline_model_parallel_rank"):
        getattr(update.mpu, f"get_{name}").return_value = 0
    update.all_gather_param = lambda name, param: param
    update.convert_to_hf = lambda args, model, name, param, quantization: [(name, param)]
    updater = update.UpdateWeightFromDistributed(args, [], dict, model_name="llama", quantization_config=None)
    lock = import_module("slime.ray.utils").Lock.options(num_cpus=0).remote()
    updater.connect_rollout_engines([engine], lock, servers["default"].engine_gpu_counts)

    def sync(folder):
        update.named_params_and_buffers = lambda *_: stand_ins.trained_model(folder).named_parameters()
        updater.update_weights()
        assert ray.get(engine.get_weight_version.remote()) == str(updater.weight_version)

    for action in ("snapshot", "reset_tensors"):  # --check-weight-update-equal
        ray.get(engine.check_weights.remote(action))
    sync(old_folder)
    ray.get(engine.check_weights.remote("compare"))
    ray.get(engine.release_memory_occupation.remote())
    ray.get(engine.resume_memory_occupation.remote(["weights"]))
    sync(new_folder)
    ray.get(engine.resume_memory_occupation.remote(["kv_cache", "cuda_graph"]))
    after = await sample(url)
    updater.disconnect_rollout_engines()
    stand_ins.report(before=before, after=after, fresh=await sample(fresh_url))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
