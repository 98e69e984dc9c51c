"""schemathesis on our own OpenAPI schema. TRUEROLL_SCHEMATHESIS_PYTHON names a Python that has it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.isolated import loopback_only
from tests.support.served import serve_process

PYTHON = os.environ.get("TRUEROLL_SCHEMATHESIS_PYTHON")
# These hold every later request, or discard the weights, so they run last.
STOPPING = "^/(pause|update_weights_from_disk|sleep|release_memory_occupation|weights_checker|collective_rpc)"

pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="set TRUEROLL_SCHEMATHESIS_PYTHON"),
    pytest.mark.timeout(3600),
]


def test_no_request_gets_a_5xx(tiny_chat_model, tmp_path):
    flags = ("--max-model-len", "64", "--return-sampling-mask", "--record", str(tmp_path / "rollouts.jsonl"))
    # Offline, since the server would look up a made-up checkpoint, and call a made-up trainer's address.
    with loopback_only(), serve_process(tiny_chat_model, *flags) as (_, http, _):
        schema = http.get("/openapi.json").json()
        for name in schema["components"]["schemas"].values():
            name.get("properties", {}).pop("model", None)  # A made-up name would end every request in a 404.
        (tmp_path / "openapi.json").write_text(json.dumps(schema))
        command = [Path(PYTHON).with_name("schemathesis"), "run", "openapi.json", "--url", str(http.base_url)]
        command += ["--checks", "not_a_server_error", "--seed", "0", "--max-examples", "50", "--no-shrink"]
        command += [
            "--phases",
            "coverage,fuzzing",
            "--request-timeout",
            "120",
            "--suppress-health-check",
            "all",
        ]
        for selection in ("--exclude-path-regex", "--include-path-regex"):
            subprocess.run([*command, selection, STOPPING], cwd=tmp_path, check=True)
        assert http.get("/health").status_code == 200
