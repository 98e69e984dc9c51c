"""SGLang's own HTTP server and tokenizer manager, over a scheduler that needs no model. Takes its flags.

A sample's ids and logprobs follow from the prompt's last id, the position and the number of updates.
"""

import multiprocessing
import os
import sys
import time
from array import array
from importlib.machinery import ModuleSpec
from itertools import accumulate
from unittest.mock import MagicMock

LARGEST_MASK = 8192
UNUSED = ("torchvision", "soundfile", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class StandIns:
    """For packages that SGLang imports, and that only a model would use."""

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(UNUSED) else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


import transformers  # noqa: E402, F401 (first, so that it finds no torchvision)

sys.meta_path.insert(0, StandIns())

import msgspec  # noqa: E402
import numpy as np  # noqa: E402
import zmq  # noqa: E402
from sglang.srt.managers import io_struct as io  # noqa: E402
from sglang.srt.sampling.sampling_mask import SamplingMaskChunk  # noqa: E402


class Scheduler:
    def __init__(self, ports):
        context = zmq.Context()
        self.inbox, self.outbox = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        self.inbox.connect(ports.scheduler_input_ipc_name)
        self.outbox.connect(ports.tokenizer_ipc_name)
        self.running = {}  # rid: [request, tokens so far]
        self.paused = False
        self.updates = 0
        self.calls = []

    def run(self):
        while True:
            while self.inbox.poll(0 if self.running and not self.paused else None):
                self.take(io.sock_recv(self.inbox))
            for _ in range(4):  # Faster than the front end writes its events, as a GPU is.
                if self.running:
                    self.step()
            time.sleep(0.001)

    def take(self, message):
        name = type(message).__name__
        if name == "TokenizedGenerateReqInput":
            if message.return_sampling_mask and message.sampling_params.top_k > LARGEST_MASK:
                refusal = {"type": "abort", "status_code": 400, "message": "A mask requires a finite top_k."}
                io.sock_send(self.outbox, io.AbortReq(rid=message.rid, finished_reason=refusal))
            else:
                self.running[message.rid] = [message, 0]
        elif name == "AbortReq":
            for rid in list(filter(message.matches, self.running)):
                del self.running[rid]
                io.sock_send(self.outbox, io.AbortReq(rid=rid))
        elif name in ("PauseGenerationReqInput", "ContinueGenerationReqInput"):
            self.paused = name.startswith("Pause")
        elif name == "GetInternalStateReq":
            self.reply(io.GetInternalStateReqOutput, internal_state={"calls": self.calls})
        elif output := getattr(io, name.replace("Input", "Output"), None) if "Input" in name else None:
            self.updates += name.startswith("UpdateWeightsFrom")
            self.calls.append([name, getattr(message, "rank_offset", None)])
            self.reply(output, success=True, message="")

    def reply(self, kind, **values):
        names = {field.name: field.required for field in msgspec.structs.fields(kind)}
        blanks = {name: None for name, required in names.items() if required}
        io.sock_send(self.outbox, kind(**blanks | {name: values[name] for name in values.keys() & names}))

    def step(self):
        rows = [self.draw(rid) for rid in list(self.running)]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        ids = array("q", [row["output_token_logprobs_idx"][0] for row in rows])
        offsets = [0, *accumulate(1 for _ in rows)]
        self.reply(io.BatchTokenIDOutput, output_ids_flat=ids, output_ids_offsets=offsets, **columns)

    def draw(self, rid):
        request, done = self.running[rid]
        params = request.sampling_params
        token = (request.input_ids[-1] + done + 1 + 100 * self.updates) % 250
        logprob = -(token % 8 + 1) / 8 * params.temperature
        self.running[rid][1] = done = done + 1
        finished = done >= params.max_new_tokens
        if finished:
            del self.running[rid]
        support = [token] if params.top_p < 0.01 else [token, 251]
        drawn = [logprob / 2, -1.0] if support[1:] else [0.0]
        mask = SamplingMaskChunk(
            lengths=np.array([len(support)], np.int32),
            token_ids=np.array(support, np.int32),
            logprobs=np.array(
                drawn if request.sampling_logprobs_mode == "support" else drawn[:1], np.float32
            ),
        )
        counts = dict.fromkeys(("cached_tokens", "retraction_count", "image_tokens", "audio_tokens"), 0)
        stats = io.RequestOutputStats(
            prompt_tokens=len(request.input_ids),
            cached_tokens_details=None,
            video_tokens=0,
            time_stats=None,
            **counts,
        )
        top = range(request.top_logprobs_num)
        return {
            "rids": rid,
            "finished_reasons": {"type": "length", "length": done} if finished else None,
            "completion_tokens": done,
            "reasoning_tokens": 0,
            "request_stats": stats,
            "output_token_logprobs_val": [logprob],
            "output_token_logprobs_idx": [token],
            "output_top_logprobs_val": [[logprob - rank for rank in top]],
            "output_top_logprobs_idx": [[token + rank for rank in top]],
            "output_token_sampling_mask": mask if request.return_sampling_mask else None,
        }


def run_scheduler(server_args, ports, *arguments):
    pipe = next(one for one in arguments if hasattr(one, "send"))
    limits = {"max_total_num_tokens": 4096, "max_req_len": 511, "max_req_input_len": 506}
    pipe.send({"status": "ready", "startup_time": None} | limits)
    if arguments[1] == 0:  # Its tensor-parallel rank.
        Scheduler(ports).run()
    idle()


def idle(*_):
    while True:
        time.sleep(3600)


if __name__ == "__main__":
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    multiprocessing.set_start_method("fork")  # Spawned, each process would import all of SGLang again.
    multiprocessing.set_start_method = lambda *_, **__: None
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    launch_server(
        prepare_server_args(sys.argv[1:]),
        run_scheduler_process_func=run_scheduler,
        run_detokenizer_process_func=idle,
    )
