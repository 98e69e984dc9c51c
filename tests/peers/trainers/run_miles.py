"""miles's external engine, as a Ray actor; its /generate and session clients; and its FSDP update."""

import asyncio
import json
import sys
from argparse import Namespace
from importlib import import_module
from types import SimpleNamespace
from urllib.parse import urlparse

import stand_ins
from stand_ins import LENGTH, PROMPT, SEED


def set_up():
    sys.path.append(str(stand_ins.SOURCES / "miles"))
    stand_ins.sglang()
    stand_ins.stub(
        "megatron", "miles.backends.megatron_utils", but=["miles.backends.megatron_utils.ft.types"]
    )
    stand_ins.skip_init("miles.backends.fsdp_utils")


def arguments(folder):
    return Namespace(
        rollout_external=True,
        hf_checkpoint=folder,
        seed=1,
        num_gpus_per_node=8,
        update_weight_buffer_size=20_000,
        sglang_server_concurrency=4,
        rollout_max_response_len=LENGTH,
        **dict.fromkeys(["lora_rank", "eval_num_gpus"], 0),
        **dict.fromkeys(["sglang_dp_size", "sglang_pp_size", "sglang_ep_size"], 1),
        **dict.fromkeys(["rollout_num_gpus", "rollout_num_gpus_per_engine"], 1),
        **dict.fromkeys(["env_report", "rollout_max_context_len", "lora_adapter_path"]),
        **dict.fromkeys(["sglang_router_policy", "sglang_speculative_algorithm"]),
        **dict.fromkeys(["use_rollout_routing_replay", "use_rollout_indexer_replay"], False),
        **dict.fromkeys(["offload_rollout", "fp16", "use_distributed_post"], False),
    )


async def main(url, fresh_url, old_folder, new_folder):
    set_up()
    stand_ins.no_cuda()
    stand_ins.start_ray("run_miles.set_up")
    stand_ins.one_rank()
    ray, args, port = import_module("ray"), arguments(new_folder), urlparse(url).port
    http = import_module("miles.utils.http_utils")
    single_turn = import_module("miles.rollout.generate_hub.single_turn")
    session = import_module("miles.rollout.session.core")
    update = import_module("miles.backends.fsdp_utils.update_weight_utils")
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(new_folder)

    async def sample(url):
        args.sglang_router_ip, args.sglang_router_port = "127.0.0.1", urlparse(url).port
        task = SimpleNamespace(
            args=args,
            state=SimpleNamespace(tokenizer=tokenizer, processor=None),
            sample=single_turn.Sample(prompt=tokenizer.decode(PROMPT)),
            sampling_params={"max_new_tokens": LENGTH, "sampling_seed": SEED, "temperature": 0.7},
        )
        done = (await single_turn.generate(task)).samples
        return done.tokens[len(PROMPT) :], done.rollout_log_probs

    async def sample_in_session(url):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": LENGTH, "seed": SEED}
        body["temperature"] = 0.7
        tito = SimpleNamespace(chat_template_kwargs=None)
        request, *_ = session.prepare_chat_request(json.dumps(body), args, tito)
        reply = await http.post(f"{url}/v1/chat/completions", request | {"input_ids": PROMPT})
        _, choice, _, ids = session.extract_completion({"response_body": json.dumps(reply)})
        return ids, [entry[0] for entry in choice["meta_info"]["output_token_logprobs"]]

    class Engine(import_module("miles.backends.sglang_utils.sglang_engine").SGLangEngine):
        def init_weights_update_group(self, *group, backend):
            return super().init_weights_update_group(*group, "gloo")

    join = update.init_process_group
    update.init_process_group = lambda backend, **group: join("gloo", **group)

    engine = ray.remote(Engine).options(num_cpus=0).remote(args, 0, base_gpu_id=0)
    where = {"host": "127.0.0.1", "router_ip": "127.0.0.1", "router_port": port}
    ray.get(engine.init.remote(f"127.0.0.1:{port}", port, None, **where))
    http.init_http_client(args)
    import_module("miles.utils.distributed_utils").init_gloo_group()
    before = await sample(url)

    updater = update.UpdateWeightFromDistributed(args, stand_ins.trained_model(new_folder))
    updater.connect_rollout_engines([engine], None)
    updater.update_weights()
    assert ray.get(engine.get_weight_version.remote()) == "1"
    checked = ray.get(engine.check_weights.remote("checksum"))
    assert import_module("miles.utils.audit_utils.checksum_utils").flatten_inference_engine_checksums(
        [[checked]]
    )
    after = await sample(url)
    assert await sample_in_session(url) == after
    stand_ins.report(before=before, after=after, fresh=await sample(fresh_url))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
