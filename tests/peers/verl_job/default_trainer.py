"""One step's rollouts as verl's default trainer gets them: from its agent loops, through TransferQueue."""

import asyncio
import sys
import uuid

import transfer_queue as tq
from job import configured, run, start
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.utils import tensordict_utils

SAMPLES = 4
TEXTS = ["Hi", "Why?", "Hi"]


async def main():
    config = configured(sys.argv[1], f"rollout.n={SAMPLES}", "rollout.agent.num_workers=1")
    assert config.trainer.use_v1
    config.transfer_queue.enable = True
    config.transfer_queue.backend.SimpleStorage.num_data_storage_units = 1
    tq.init(config.transfer_queue)
    _, servers = await start(config)
    manager = await AgentLoopManagerTQ.create(config=config, llm_client=servers.get_client())

    uids = [str(uuid.uuid4()) for _ in TEXTS]
    prompts = [[{"role": "user", "content": text}] for text in TEXTS]
    rows = {"uid": uids, "index": list(range(len(TEXTS))), "raw_prompt": prompts}
    manager.generate_sequences(tensordict_utils.get_tensordict(rows, {"global_steps": 1}))
    while True:
        tags = (await tq.async_kv_list("train")).get("train", {})
        states = {tags.get(uid, {}).get("status") for uid in uids}
        assert "failure" not in states
        if states == {"finished"}:
            break
        await asyncio.sleep(0.2)

    groups = []
    for uid in uids:
        keys = [f"{uid}_{session}_0" for session in range(SAMPLES)]
        found = await tq.async_kv_batch_get(keys=keys, partition_id="train", select_fields=["responses"])
        groups.append([response.tolist() for response in found["responses"]])
    return groups


run(main)
