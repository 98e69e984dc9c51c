"""SkyRL's RemoteInferenceClient and broadcast sender, with the sleeps of a colocated run."""

import asyncio
import sys
from importlib import import_module
from types import SimpleNamespace

import stand_ins
from stand_ins import LENGTH, PROMPT, SEED

url, fresh_url, old_folder, new_folder = sys.argv[1:]
TRAIN = "skyrl.backends.skyrl_train"
sys.path.append(str(stand_ins.SOURCES / "SkyRL"))
stand_ins.vllm("0.26")
stand_ins.skip_init("skyrl.backends", f"{TRAIN}.weight_sync")
stand_ins.one_rank()
Client = import_module(f"{TRAIN}.inference_servers.remote_inference_client").RemoteInferenceClient
broadcast = import_module(f"{TRAIN}.weight_sync.broadcast_strategy")


def connect(url):
    return Client(proxy_url=url, server_urls=[url], data_parallel_size=1, model_name="policy")


async def sample(client):
    params = {"max_tokens": LENGTH, "min_tokens": 1, "logprobs": 0, "seed": SEED, "top_k": -1, "stop": None}
    reply = await client.generate({"prompt_token_ids": [PROMPT], "sampling_params": params})
    return reply["response_ids"][0], reply["response_logprobs"][0]


async def send(sender, folder):
    tensors = stand_ins.trained_model(folder).state_dict()
    shapes = [list(one.shape) for one in tensors.values()]
    metadata = {"names": list(tensors), "dtype_names": ["bfloat16"] * len(tensors), "shapes": shapes}
    await sender.send_chunks([SimpleNamespace(names=list(tensors), tensors=list(tensors.values()))], metadata)


async def main():
    async with connect(url) as client, connect(fresh_url) as fresh:
        before = await sample(client)
        ranks, _ = await client.get_world_size()
        info = broadcast.BroadcastInitInfo(
            master_addr="127.0.0.1",
            master_port=29612,
            rank_offset=1,
            world_size=ranks + 1,
            override_existing_receiver=True,
        )
        sender, _ = await asyncio.gather(
            asyncio.to_thread(broadcast.BroadcastTransferStrategy.create_sender, info, client),
            client.init_weight_update_communicator(info),
        )
        await client.sleep()
        await client.wake_up(["weights"])
        await send(sender, new_folder)
        await client.wake_up(["kv_cache"])
        await client.reset_prefix_cache()
        after = await sample(client)

        for folder, expected in ((old_folder, before), (new_folder, after)):  # As a fully async run does it.
            await client.pause_generation()
            await client.sleep_for_weight_sync()
            await client.wake_for_weight_sync(["weights"])
            await send(sender, folder)
            await client.wake_for_weight_sync(["kv_cache"])
            await client.resume_generation()
            assert await sample(client) == expected
        stand_ins.report(before=before, after=after, fresh=await sample(fresh))


asyncio.run(main())
