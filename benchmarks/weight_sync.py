"""A weight sync over gloo, against a bare broadcast of the same tensors plus an update from memory.

python benchmarks/weight_sync.py [--model NAME] [--dtype int16] [--bucket-mb 512] [--repeats 5]

The sync is slime's: pause, flush, the buckets, continue, against `trueroll serve`. The bare broadcast goes to
another process, into buffers that it keeps. The three take turns, and each round sends other weights.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx2
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from trueroll import Engine
from trueroll.host.model_files import ModelFiles

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
HOST = "127.0.0.1"


def broadcast(group, tensors):
    for work in [group.broadcast(tensor, 0) for tensor in tensors]:
        work.wait()


def receive_bare(port, shapes, rounds):
    group = dist.ProcessGroupGloo(dist.TCPStore(HOST, port, 2), 1, 2)
    buffers = [torch.zeros(shape, dtype=dtype) for shape, dtype in shapes]
    for _ in range(rounds):
        broadcast(group, buffers)
        group.barrier().wait()


def bare_sender(tensors, rounds):
    store = dist.TCPStore(HOST, 0, 2, is_master=True, wait_for_workers=False)
    shapes = [(tensor.shape, tensor.dtype) for tensor in tensors.values()]
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=receive_bare, args=(store.port, shapes, rounds), daemon=True).start()
    group = dist.ProcessGroupGloo(store, 0, 2)

    def send():
        broadcast(group, tensors.values())
        group.barrier().wait()

    return send


def in_buckets(tensors, limit):
    buckets = [{}]
    for name, tensor in tensors.items():
        if buckets[-1] and sum(one.nbytes for one in buckets[-1].values()) + tensor.nbytes > limit:
            buckets.append({})
        buckets[-1][name] = tensor
    return buckets


def sync_sender(http, buckets):
    pool = ThreadPoolExecutor(1)

    def post(path, **body):
        http.post(path, json=body).raise_for_status()

    store = dist.TCPStore(HOST, 0, 2, is_master=True, wait_for_workers=False)
    where = {"master_address": HOST, "master_port": store.port, "rank_offset": 1, "world_size": 2}
    joined = pool.submit(post, "/init_weights_update_group", **where, group_name="g", backend="gloo")
    group = dist.ProcessGroupGloo(
        dist.PrefixStore("cpu/", dist.PrefixStore("g/", dist.PrefixStore("g", store))), 0, 2
    )
    joined.result()

    def send():
        post("/pause_generation")
        post("/flush_cache")
        for bucket in buckets:
            received = pool.submit(
                post,
                "/update_weights_from_distributed",
                names=list(bucket),
                dtypes=[str(tensor.dtype) for tensor in bucket.values()],
                shapes=[tensor.shape for tensor in bucket.values()],
                group_name="g",
            )
            broadcast(group, bucket.values())
            received.result()
        post("/continue_generation")

    return send


@contextmanager
def server(model, *flags):
    command = [sys.executable, "-m", "trueroll", "serve", model, "--port=0", "--skip-tokenizer-init", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"on (http://\S+)", line)))
            yield httpx2.Client(base_url=url, timeout=300, trust_env=False)
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="int16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bucket-mb", type=float, default=512, help="slime's default")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    tensors = load_file(ModelFiles(args.model).require("model.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # In memory, as a trainer's are.
    buckets, rounds = in_buckets(tensors, args.bucket_mb * 2**20), args.repeats + 1
    with (
        server(args.model, f"--dtype={args.dtype}", f"--threads={args.threads}") as http,
        Engine(args.model, dtype=args.dtype, threads=args.threads, skip_tokenizer_init=True) as engine,
    ):
        ways = {
            "bare broadcast": bare_sender(tensors, rounds),
            "update from memory": partial(engine.update_weights, tensors),
            "sync": sync_sender(http, buckets),
        }
        seconds = {name: [] for name in ways}
        for _ in range(rounds):
            tensors["model.norm.weight"] *= 1.0625
            for name, run in ways.items():
                start = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - start)
            served = http.get("/server_info").json()["trueroll"]["backend"]["fingerprint"]
            assert served == engine.info.fingerprint, "the sync gave other weights"

    megabytes = sum(tensor.nbytes for tensor in tensors.values()) / 1e6
    print(f"{len(tensors)} tensors, {megabytes:.0f} MB in {len(buckets)} buckets; medians after a warm-up")
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:20}{median:7.3f} s")
    ratio = medians["sync"] / (medians["bare broadcast"] + medians["update from memory"])
    print(f"sync / (bare broadcast + update from memory) = {ratio:.2f}")


if __name__ == "__main__":
    main()
