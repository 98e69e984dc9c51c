"""TRL's two clients: that of vllm_mode="server", and AsyncGRPO's."""

import sys
from importlib import import_module

import stand_ins
from stand_ins import LENGTH, PROMPT, SEED

url, fresh_url, old_folder, new_folder = sys.argv[1:]
stand_ins.vllm("0.35")
import_module("trl.import_utils").is_vllm_available = lambda min_version=None: True
import_module("accelerate").PartialState()  # For TRL's logger.
VLLMClient = import_module("trl.generation.vllm_client").VLLMClient
transfer = import_module("trl.generation.weight_transfer")


def sample(client):
    reply = client.generate([PROMPT], max_tokens=LENGTH, generation_kwargs={"seed": SEED})
    return reply["completion_ids"][0], [top[0] for top in reply["logprobs"][0]]


client = VLLMClient(url)
client.init_communicator("cuda")
before = sample(client)
client.update_model_params(stand_ins.trained_model(new_folder))
client.reset_prefix_cache()
after = sample(client)
client.close_communicator()


def sync_as_async_grpo(folder):
    named = dict(stand_ins.trained_model(folder).named_parameters())
    shapes = [list(one.shape) for one in named.values()]
    info = {"names": list(named), "dtype_names": ["bfloat16"] * len(named), "shapes": shapes}
    sender = transfer.WeightTransferClient(transfer.AsyncVLLMClient(url), info)
    sender.init_weight_transfer()
    sender.pause()
    sender.send_weights(iter(named.items()))
    sender.resume()
    sender.destroy()


sync_as_async_grpo(old_folder)
assert sample(client) == before
sync_as_async_grpo(new_folder)
assert sample(client) == after
stand_ins.report(before=before, after=after, fresh=sample(VLLMClient(fresh_url)))
