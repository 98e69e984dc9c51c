"""docs/guides/tutorial.md, as it is written, where there is nothing to reach but loopback."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.isolated import QUIET, loopback_only, running, wait_for_model
from tests.support.tiny import SMOL
from trueroll.host.model_files import ModelFiles
from trueroll.rollouts import read_rollouts

PAGE = (Path(__file__).parents[2] / "docs/guides/tutorial.md").read_text(encoding="utf-8")


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="a namespace takes root and iproute2")
@pytest.mark.timeout(600)
def test_the_tutorial_runs(tmp_path, monkeypatch):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        ModelFiles(SMOL).require(name)
    serve = shlex.split(re.search(r"^trueroll serve .*", PAGE, re.MULTILINE)[0])
    source = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    log = tmp_path / "server.log"
    with loopback_only(), running([sys.executable, "-m", *serve], log) as server:
        wait_for_model("http://127.0.0.1:8000", SMOL, server, log)
        env = os.environ | QUIET | {"no_proxy": "*", "OMP_WAIT_POLICY": "PASSIVE"}
        done = subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    rollouts = list(read_rollouts("episodes.jsonl"))
    assert {rollout.group for rollout in rollouts} == {"0", "1", None}
    weights = {rollout.episode: rollout.turns[0].weight_versions[0] for rollout in rollouts}
    assert (weights["task0/try0"].version, weights["after"].version) == ("default", "1")
    assert weights["task0/try0"].fingerprint != weights["after"].fingerprint
