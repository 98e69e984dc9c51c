"""A trainer's end of a group, over gloo on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
TIMEOUT = timedelta(seconds=120)


def specs(tensors, dtypes="dtypes"):
    return {
        "names": list(tensors),
        dtypes: [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


class Sender:
    """Rank 0 of SGLang's update group, or of vLLM's or prime-rl's. `post(path, body)` reaches the server."""

    def __init__(self, post, *, vllm=None, prime_rl=False, size=2, **fields):
        self._post, self._pool = post, ThreadPoolExecutor(2)
        self._store = store = dist.TCPStore("127.0.0.1", 0, size, True, TIMEOUT, wait_for_workers=False)
        where = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1}
        where["world_size"] = size
        if prime_rl:
            body = {
                "host": "127.0.0.1",
                "port": store.port,
                "rank_offset": 0,
                "inference_world_size": size - 1,
            }
            joined = self._pool.submit(post, "/init_broadcaster", body)
        elif vllm is None:
            body = where | {"backend": "gloo", "group_name": "g"} | fields
            joined = self._pool.submit(post, "/init_weights_update_group", body)
            store = dist.PrefixStore("cpu/", dist.PrefixStore("g/", dist.PrefixStore("g", store)))
        else:
            joined = self._pool.submit(post, "/init_weight_transfer_engine", {"init_info": where | vllm})
        self.group = dist.ProcessGroupGloo(store, 0, size, TIMEOUT)
        assert joined.result().status_code == 200, joined.result().text

    def announce(self, tensors, **fields):
        body = specs(tensors) | {"group_name": "g"} | fields
        return self._pool.submit(self._post, "/update_weights_from_distributed", body)

    def announce_to_vllm(self, tensors, **fields):
        body = {"update_info": specs(tensors, "dtype_names") | fields}
        return self._pool.submit(self._post, "/update_weights", body)

    def broadcast(self, tensors, timeout=TIMEOUT):
        options = dist.BroadcastOptions()
        options.timeout = timeout
        for work in [self.group.broadcast([tensor], options) for tensor in tensors]:
            work.wait()

    def send(self, tensors, **fields):
        reply = self.announce(tensors, **fields)
        self.broadcast(tensors.values())
        return reply.result()

    def die(self):
        self.group = None


def as_bytes(tensors):
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors.values()])
