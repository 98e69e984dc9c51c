import socket
import sys
from pathlib import Path
from typing import Any

from worker import TOP_K, TOP_P, Generate, Samples, Server


def start(options: dict[str, Any]) -> Generate:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("vLLM binds every interface: run the benchmark in a loopback-only namespace")
    seqs = options.get("max_num_seqs", 32)
    flags = f"--dtype {options['dtype']} --max-model-len 2560 --max-num-seqs {seqs} --enable-prefix-caching"
    reply_form = {"return_token_ids": True}
    if options.get("skip_tokenizer_init"):
        flags += " --skip-tokenizer-init"
        reply_form["return_tokens_as_token_ids"] = True  # Logprobs are otherwise keyed by the tokens' text.
    server = Server(
        [
            Path(sys.executable).with_name("vllm"),
            "serve",
            options["model"],
            "--generation-config=vllm",
            *flags.split(),
        ],
        VLLM_CPU_OMP_THREADS_BIND=",".join(map(str, options["cores"])),
        VLLM_CPU_KVCACHE_SPACE="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
    )

    def generate(prompts: list[list[int]], n: int, new: int, greedy: bool = False, **_: bool) -> Samples:
        settings = {"temperature": 0} if greedy else {"temperature": 1, "top_k": TOP_K, "top_p": TOP_P}
        body = {"prompt": prompts, "n": n, "max_tokens": new, "logprobs": 0, "ignore_eos": True, **settings}
        choices = server.post("/v1/completions", body | reply_form)["choices"]
        return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]

    return generate
