"""The real application under uvicorn on a loopback port, over any backend."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests.support.scripted import NoControl
from trueroll import Engine
from trueroll.engine.control import EngineControl
from trueroll.episodes import Episodes
from trueroll.server import Runner, Service, Settings, bind


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


class Server:
    """`url` is the root; `http` is a client for it, for tests that look at statuses and headers."""

    def __init__(self, service, url, loop):
        self.service, self.backend, self.url, self._loop = service, service.backend, url, loop
        self.port = int(url.rpartition(":")[2])
        limits = httpx2.Limits(max_connections=None)
        self.http = httpx2.Client(base_url=url, timeout=240, trust_env=False, limits=limits)

    def run(self, coroutine):
        """Await on the server's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(240)

    def get(self, path, **options):
        return strict_json(self._ok(self.http.get(path, **options)))

    def post(self, path, body=None, **options):
        return strict_json(self._ok(self.http.post(path, json=body, **options)))

    def events(self, path, body, **options):
        """The JSON of each server-sent event, [DONE] left out."""
        lines = self._ok(self.http.post(path, json=body | {"stream": True}, **options)).split("\n")
        return [strict_json(line[6:]) for line in lines if line.startswith("data: {")]

    @staticmethod
    def _ok(response):
        assert response.status_code == 200, response.text
        return response.text


@contextmanager
def serving(backend, tokenizer=None, episodes=None, **settings):
    """`settings` are those of trueroll.server.Settings. The backend stays the caller's to close."""
    control = getattr(backend, "control", None) or NoControl()
    if isinstance(backend, Engine):
        control = EngineControl(backend, settings.get("weight_transfer_backend"))
    if tokenizer is not None:  # As `trueroll serve` does.
        tokenizer = tokenizer.limited_to(backend.info.max_model_len)
        episodes = Episodes(tokenizer) if episodes is None else episodes
    service = Service(backend, tokenizer, episodes, Settings(**settings), control)
    loop = asyncio.new_event_loop()
    with bind("127.0.0.1", 0) as listener:
        runner = Runner(service, listener, drain_timeout=0)
        handle = Server(service, runner.url, loop)
        thread = threading.Thread(
            target=loop.run_until_complete, args=(runner.serve([listener]),), daemon=True
        )
        thread.start()
        try:
            wait_until(lambda: runner.started)
            with handle.http:
                yield handle
        finally:
            if isinstance(backend, Engine) and thread.is_alive():
                handle.run(control.aclose())
            loop.call_soon_threadsafe(runner.stop)
            thread.join()
            loop.close()


@contextmanager
def serve_process(model, *flags, **environment):
    """The real command: its process, a client for it, and its log so far."""
    command = [sys.executable, "-m", "trueroll", "serve", model, "--port", "0", "--threads", "1", *flags]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | environment
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, pipesize=2**20, text=True, env=environment
    ) as server:
        try:
            log = ""
            while not (found := re.search(r"on (http://\S+)", log)):
                log += (line := server.stderr.readline())
                assert line, log
            with httpx2.Client(base_url=found[1], timeout=120, trust_env=False) as http:
                yield server, http, log
        finally:
            server.kill()
