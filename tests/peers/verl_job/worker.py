"""verl's hybrid worker. In place of FSDP, which verl runs only on accelerators, tensors come from a file."""

from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker


class Worker(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def join(self):
        torch.distributed.init_process_group("gloo")

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def hold(self, folder, leave_out=0):
        tensors = list(load_file(f"{folder}/model.safetensors").items())[leave_out:]
        # FSDP sends float32, and Megatron bfloat16.
        tensors[::2] = [(name, tensor.float()) for name, tensor in tensors[::2]]
        engine = SimpleNamespace(
            get_per_tensor_param=lambda **_: (iter(tensors), None), is_param_offload_enabled=False
        )
        self.actor = SimpleNamespace(engine=engine)
