"""One engine in a process of its own, driven by benchmarks/speed.py through JSON lines.

An engine's module has `start(options)`, which returns `generate(prompts, n, new, **variant)`: for each prompt
and sample, in order, its ids and logprobs. Variants: `greedy`, and `reuse` when a prefix cache would help.
"""

import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

Samples = list[tuple[list[int], list[float]]]
Generate = Callable[..., Samples]
TOP_K, TOP_P = 50, 0.95


class Server:
    """A peer's own HTTP server, on loopback. It ends with this process's group."""

    def __init__(self, command: list[Any], **environment: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self.process = subprocess.Popen(words, env=os.environ | environment, stdin=subprocess.DEVNULL)
        for _ in range(3000):
            if self.process.poll() is not None:
                break
            with contextlib.suppress(urllib.error.URLError):
                self.opener.open(f"{self.url}/health").close()
                return
            time.sleep(0.2)
        raise RuntimeError(f"{words[0]} did not start")

    def post(self, route: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        with self.opener.open(request) as reply:
            return json.load(reply)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Peers print.
    options = json.loads(sys.argv[2])
    generate = importlib.import_module(f"run_{sys.argv[1]}").start(options)
    for line in sys.stdin:
        call = json.loads(line)
        started = time.perf_counter()
        samples = generate(**call)
        print(json.dumps({"seconds": time.perf_counter() - started, "samples": samples}), file=replies)


if __name__ == "__main__":
    main()
