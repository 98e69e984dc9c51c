"""What lets a trainer's client code run with no GPU: gloo for NCCL, and empty CUDA streams and libraries."""

import importlib.machinery
import json
import os
import sys
from contextlib import nullcontext
from dataclasses import make_dataclass
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

SOURCES = Path(os.environ["TRUEROLL_TRAINERS_SOURCES"])
PROMPT, SEED, LENGTH = [1, 4093, 198, 28120, 2, 198], 11, 8


def _exit_at_once(*error):
    """A client that fails may leave a thread waiting for the server, which Python would join."""
    sys.__excepthook__(*error)
    os._exit(1)


sys.excepthook = _exit_at_once


class _Empty(ModuleType):
    """Has a class under every name."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, MagicMock(name=name) if name[0].islower() else type(name, (), {}))
        return getattr(self, name)


class _Finder:
    def __init__(self, roots, real):
        self._roots, self._real = roots, real

    def find_spec(self, name, path, target=None):
        if name not in self._real and any(f"{name}.".startswith(f"{root}.") for root in self._roots):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        module.__path__ = [str(Path(folder, *module.__name__.split("."))) for folder in sys.path]


def stub(*roots, but=()):
    """Empties these packages, and all below them but the modules named."""
    sys.meta_path.insert(0, _Finder(roots, but))


def skip_init(*packages):
    """Their modules stay real. Their __init__.py, which imports the GPU trainer, is not run."""
    for name in packages:
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(Path(folder, *name.split("."))) for folder in sys.path]


class _Idle(nullcontext):
    """A CUDA stream or event."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, name):
        return lambda *_: None


def no_cuda():
    import torch

    torch.cuda.Stream = torch.cuda.current_stream = torch.accelerator.current_stream = torch.Event = _Idle
    torch.cuda.stream = torch.accelerator.device_index = nullcontext
    torch.Tensor.cuda = lambda tensor: tensor
    torch.Tensor.record_stream = torch.accelerator.current_device_index = lambda *_: None


class GlooCommunicator:
    """In place of vLLM's PyNcclCommunicator, on the same StatelessProcessGroup."""

    disabled = False

    def __init__(self, group, device):
        import torch

        self.group, self.rank, self.device = group, group.rank, torch.device("cpu")
        timeout = timedelta(seconds=120)
        self._gloo = torch.distributed.ProcessGroupGloo(group.store, group.rank, group.world_size, timeout)

    def broadcast(self, tensor, src, stream=None):
        self._gloo.broadcast(tensor, src).wait()

    def destroy(self):
        self._gloo = None


def vllm(version):
    """Its rendezvous, its packing of weights, and its trainer's engine and client are real."""
    sys.path.append(str(SOURCES / f"vllm-{version}"))
    transfer = ["base", "clients", "nccl_common", "nccl_engine", "packed_tensor"]
    real = ["utils", "device_communicators.pynccl_wrapper", *(f"weight_transfer.{name}" for name in transfer)]
    stub("vllm", but=["vllm.utils.math_utils", *(f"vllm.distributed.{name}" for name in real)])
    no_cuda()
    import vllm.distributed.device_communicators.pynccl as pynccl
    import vllm.utils.network_utils as network

    pynccl.PyNcclCommunicator = GlooCommunicator
    network.get_ip, network.get_open_port = lambda: "127.0.0.1", lambda: 29611


def sglang():
    """An external engine needs only the names of its launch arguments."""
    stub("sglang", "sglang_router")
    import sglang.srt.server_args as module

    names = """model_path trust_remote_code random_seed enable_memory_saver host port nccl_port nnodes
        node_rank dist_init_addr gpu_id_step base_gpu_id tp_size dp_size pp_size ep_size skip_server_warmup
        enable_draft_weights_cpu_backup enable_metrics enable_return_routed_experts"""
    module.ServerArgs = make_dataclass("ServerArgs", names.split())


def start_ray(setup):
    """`setup` names the function that each worker must run first."""
    import ray

    ray.init(
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=10**8,
        _node_ip_address="127.0.0.1",
        runtime_env={"worker_process_setup_hook": setup},
    )


def one_rank():
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def trained_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def report(**findings):
    print("FINDINGS", json.dumps(findings))
