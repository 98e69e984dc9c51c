"""prime-rl's admin client and NCCL sender. It samples through the `renderers` client."""

import asyncio
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import stand_ins
from openai import AsyncOpenAI
from stand_ins import LENGTH, PROMPT, SEED

url, fresh_url, old_folder, new_folder = sys.argv[1:]
sys.path += [str(stand_ins.SOURCES / "prime-rl" / part) for part in ("src", "packages/prime-rl-configs/src")]
stand_ins.vllm("0.26")
stand_ins.stub("verifiers", "pynvml", "wandb", "prime_rl.configs", "prime_rl.utils.nccl")
stand_ins.stub("prime_rl.trainer", but=["prime_rl.trainer.conversion_utils"])
stand_ins.skip_init("prime_rl.transports", "prime_rl.transports.weights")
admin = import_module("prime_rl.utils.client")
nccl = import_module("prime_rl.transports.weights.nccl")
renderers = import_module("renderers")
generate = import_module("renderers.client").generate


async def sample(url):
    renderer = renderers.create_renderer(
        import_module("transformers").AutoTokenizer.from_pretrained(new_folder),
        renderers.DefaultRendererConfig(),
    )
    reply = await generate(
        client=AsyncOpenAI(base_url=f"{url}/v1", api_key="EMPTY"),
        renderer=renderer,
        messages=[],
        prompt_ids=PROMPT,
        model="policy",
        sampling_params={"max_tokens": LENGTH, "seed": SEED},
    )
    return reply["completion_ids"], reply["completion_logprobs"]


async def main():
    config = SimpleNamespace(
        admin_base_url=None, base_url=url, headers={}, headers_from_env={}, api_key_var="NONE"
    )
    clients = admin.setup_admin_clients(config)
    await admin.check_health(clients)
    await admin.maybe_check_has_model(clients, "policy")
    before = await sample(url)

    await admin.update_weights(clients, Path(new_folder), step=1)  # By disk.
    by_disk = await sample(url)
    await admin.update_weights(clients, Path(old_folder), step=2)
    assert await sample(url) == before

    ranks = (await clients[0].get("/get_world_size")).json()["world_size"]
    sender, _ = await asyncio.gather(
        asyncio.to_thread(nccl.NCCLWeightBroadcastSender, "127.0.0.1", 29613, 0, ranks + 1, "cpu", 120),
        admin.init_nccl_broadcast(clients, "127.0.0.1", 29613, 120, ranks),
    )
    with tempfile.TemporaryDirectory() as folder:
        await asyncio.gather(
            asyncio.to_thread(sender.broadcast_weights, stand_ins.trained_model(new_folder), 3),
            admin.update_weights(clients, Path(folder, "step_3"), step=3),
        )
    after = await sample(url)
    assert after == by_disk
    stand_ins.report(before=before, after=after, fresh=await sample(fresh_url))


asyncio.run(main())
