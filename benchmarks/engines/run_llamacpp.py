from typing import Any

from worker import TOP_K, TOP_P, Generate, Samples, Server


def start(options: dict[str, Any]) -> Generate:
    servers: dict[int, Server] = {}

    def server_for(context: int) -> Server:
        if context not in servers:
            if servers:
                servers.popitem()[1].stop()
            threads = options["threads"]
            flags = f"--offline -t {threads} -tb {threads} -np 32 -c {context} -kvu -fa on --cache-ram 0"
            servers[context] = Server([options["server"], "-m", options["gguf"], *flags.split()])
        return servers[context]

    def generate(
        prompts: list[list[int]], n: int, new: int, greedy: bool = False, reuse: bool = False
    ) -> Samples:
        body = {
            "prompt": prompts,
            "n_cmpl": n,
            "n_predict": new,
            "ignore_eos": True,
            "return_tokens": True,
            "n_probs": 1,
            "min_p": 0,
            "top_k": TOP_K,
            "top_p": TOP_P,
            "temperature": 0 if greedy else 1,
            "samplers": ["top_k", "top_p", "temperature"],
            "cache_prompt": reuse,
        }
        reply = server_for(16384 if reuse else 12288).post("/completion", body)
        results = sorted(reply if isinstance(reply, list) else [reply], key=lambda result: result["index"])
        return [
            (result["tokens"], [token["logprob"] for token in result.get("completion_probabilities", [])])
            for result in results
        ]

    return generate
