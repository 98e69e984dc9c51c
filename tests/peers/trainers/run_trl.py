"""TRL's clients and vLLM's trainer engine. Each trains a little and syncs, three times in a row.

The findings give, for each way to sync, the folder that was saved after each step and what was then sampled.
"""

import copy
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import stand_ins
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from stand_ins import LENGTH, PROMPT, SEED
from transformers import AutoTokenizer

url, base_folder, scratch = sys.argv[1:]
accelerator = Accelerator(cpu=True)
stand_ins.vllm("0.36")
import_module("trl.import_utils").is_vllm_available = lambda min_version=None: True
VLLMClient = import_module("trl.generation.vllm_client").VLLMClient
generation = import_module("trl.generation.vllm_generation")
transfer = import_module("trl.generation.weight_transfer")
nccl = import_module("vllm.distributed.weight_transfer.nccl_engine")
check_weight_transfer = VLLMClient._check_weight_transfer
VLLMClient._check_weight_transfer = lambda client, device: check_weight_transfer(client, "cuda")
findings = {}


def lora_model(*targets):
    config = LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False)
    return get_peft_model(stand_ins.trained_model(base_folder).float(), config)


def sample(model_name="policy"):
    client = VLLMClient(url)
    client.model = model_name
    reply = client.generate([PROMPT], max_tokens=LENGTH, generation_kwargs={"seed": SEED})
    return reply["completion_ids"][0], [top[0] for top in reply["logprobs"][0]]


def train(way, model, sync, *, merged=False):
    """`sync` is given the step's folder, and returns a sample from the new weights."""
    findings[way] = []
    for step in range(3):
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)
        folder = str(Path(scratch, f"{way}-{step}"))
        (copy.deepcopy(model).merge_and_unload() if merged else model).save_pretrained(folder)
        findings[way].append((folder, sync(folder)))


def with_generation_backend(way, model, *, adapter_only, merged=False):
    """As GRPOTrainer does. It sends whole weights through vLLM's trainer engine."""
    backend = generation.VLLMGeneration(
        model,
        accelerator,
        AutoTokenizer.from_pretrained(base_folder),
        mode="server",
        server_base_url=url,
        group_port=29620 + len(findings),
        lora_sync_output_dir=scratch,
        max_completion_length=LENGTH,
        generation_kwargs={"seed": SEED},
    )
    assert backend.lora_sync == adapter_only

    def sync(folder):
        backend.sync_weights()
        _, ids, logprobs, *_ = backend.generate([PROMPT], None, 1)
        return ids[0], [top[0] for top in logprobs[0]]

    train(way, model, sync, merged=merged)


def with_async_client_and_adapters():
    model, client = lora_model("q_proj", "v_proj"), transfer.AsyncVLLMClient(url)
    select_adapter_sync = import_module("trl.trainer.async_grpo_trainer").select_adapter_sync
    assert select_adapter_sync(client.get_server_info(), model, SimpleNamespace(max_staleness=4))

    def sync(folder):
        client.pause()
        client.load_lora_adapter(Path(folder).name, folder)
        client.resume()
        sampled = sample(Path(folder).name)
        client.unload_lora_adapter(Path(folder).name)
        return sampled

    train("async_adapter", model, sync)


def with_async_client():
    model = stand_ins.trained_model(base_folder)
    named = dict(model.named_parameters())
    shapes = [list(parameter.shape) for parameter in named.values()]
    dtypes = [str(parameter.dtype).removeprefix("torch.") for parameter in named.values()]
    info = {"names": list(named), "dtype_names": dtypes, "shapes": shapes}
    sender = transfer.WeightTransferClient(transfer.AsyncVLLMClient(url), info)
    sender.init_weight_transfer()

    def sync(folder):
        sender.pause()
        sender.send_weights(iter(named.items()))
        sender.resume()
        return sample()

    train("async_whole", model, sync)
    sender.destroy()


def with_client():
    model, client = stand_ins.trained_model(base_folder), VLLMClient(url)
    client.init_communicator()

    def sync(folder):
        client.update_model_params(model)
        client.reset_prefix_cache()
        client.reset_encoder_cache()
        return sample()

    train("client_whole", model, sync)
    client.close_communicator()


def with_vllm_alone(way, **settings):
    """Its ModuleSource sends named_parameters(), and so no buffers."""
    model, trl_client = stand_ins.trained_model(base_folder), VLLMClient(url)
    client = import_module("vllm.distributed.weight_transfer.clients").HTTPVLLMWeightSyncClient(url)
    source = import_module("vllm.distributed.weight_transfer.base").ModuleSource(model)
    where = {"master_address": "127.0.0.1", "master_port": 29620 + len(findings), "rank": 0}
    info = nccl.NCCLTrainerInitInfo(**where, world_size=1 + trl_client.get_world_size(), **settings)
    engine = nccl.NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=source)

    def sync(folder):
        engine.send_weights()
        return sample()

    train(way, model, sync)
    baseline = trl_client._post(f"{url}/weight_checker", json={"action": "checksum"})["checksums"]
    client.start_weight_update()
    engine._send_update(source.metadata, src=0, reuse=True)
    client.finish_weight_update("checked", baseline)
    client.shutdown_weight_transfer_engine()
    engine.shutdown()


torch.manual_seed(0)
# Adapters come first: they need the base that the server started with.
with_generation_backend("generation_adapter", lora_model("q_proj", "v_proj"), adapter_only=True)
with_async_client_and_adapters()
# TRL merges an adapter that touches the output layer, and sends whole weights.
with_generation_backend("generation_merged", lora_model("q_proj", "lm_head"), adapter_only=False, merged=True)
with_generation_backend("generation_whole", stand_ins.trained_model(base_folder), adapter_only=False)
with_client()
with_async_client()
with_vllm_alone("vllm_packed", packed_buffer_size_bytes=2**20, use_load_plan=True)
with_vllm_alone("vllm_unpacked", packed=False)
stand_ins.report(ways=findings, prompt=PROMPT, settings={"seed": SEED, "max_tokens": LENGTH})
