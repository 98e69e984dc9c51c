"""audit and verify on real vLLM on CPU. TRUEROLL_VLLM_PYTHON names a Python that has it (0.32).

With -s it prints the reports that docs/reference/audit.md and docs/guides/verify.md sum up.
"""

import asyncio
from contextlib import closing

import httpx2
import pytest

from tests.support.collecting import write_jsonl
from tests.support.rows import gym_row
from tests.support.tiny import SMOL
from tests.support.vllm_server import PYTHON, URL
from trueroll.audit.checkpoints import Checkpoints
from trueroll.audit.server import audit_server
from trueroll.audit.verifier import Verifier

pytestmark = [pytest.mark.skipif(not PYTHON, reason="set TRUEROLL_VLLM_PYTHON"), pytest.mark.timeout(1500)]

SETTINGS = {"temperature": 0.7, "top_p": 0.9}


def test_audit_finds_what_vllm_is_known_for(vllm):
    print(report := asyncio.run(audit_server(URL, timeout=600)))
    known = {"no_masks", "adjacent_seeds", "not_contiguous"} | ({vllm.mode} - {"processed_logprobs"})
    found = {finding.defect for finding in report.findings} - {None, "batch_dependent", "cache_dependent"}
    assert (report.kind, found, report.count("skip")) == ("vllm", known, 0)


def test_verify_tells_rounding_from_a_setting(vllm, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Only loopback is in reach.
    messages = [{"role": "user", "content": "Write a short story about a robot."}]
    body = {"messages": messages, "n": 8, "max_tokens": 40, "logprobs": True, "return_token_ids": True}
    reply = httpx2.post(
        f"{URL}/v1/chat/completions", json=body | SETTINGS, timeout=600, trust_env=False
    ).json()
    turns = [
        (
            reply["prompt_token_ids"],
            one["token_ids"],
            [entry["logprob"] for entry in one["logprobs"]["content"]],
        )
        for one in reply["choices"]
    ]

    def causes(**settings):
        path = write_jsonl(
            tmp_path / f"{len(settings)}-settings.jsonl", [gym_row(turn, **settings) for turn in turns]
        )
        with closing(Checkpoints([SMOL])) as checkpoints:
            print(report := Verifier(checkpoints).verify(path))
        return [cause.name for cause in report.causes]

    matching, differing = ({}, SETTINGS) if vllm.mode == "raw_logprobs" else (SETTINGS, {})
    assert causes(**matching) == ["rounding_only"]
    assert causes(**differing)[0] == "temperature_left_out"
