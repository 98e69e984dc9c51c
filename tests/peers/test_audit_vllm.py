"""audit and verify on real vLLM on CPU. TRUEROLL_VLLM_PYTHON names a Python that has it (0.32)."""

import json

import httpx2

from tests.peers.test_vllm_upstream import URL, pytestmark, reference, vllm  # noqa: F401
from tests.tiny import SMOL
from tests.unit.audit.rows import gym_row, run, write

SETTINGS = {"temperature": 0.7, "top_p": 0.9}


def test_audit_finds_what_vllm_is_known_for(vllm, capsys):  # noqa: F811
    status, printed = run(capsys, "audit", URL, "--json")
    findings = json.loads(printed)["findings"]
    known = {"no_masks", "adjacent_seeds", "not_contiguous"} | ({vllm.mode} - {"processed_logprobs"})
    found = {finding["defect"] for finding in findings} - {None, "batch_dependent", "cache_dependent"}
    assert (status, found) == (1, known)
    assert "skip" not in {finding["status"] for finding in findings}


def test_verify_tells_rounding_from_a_setting(vllm, tmp_path, capsys):  # noqa: F811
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
        path = write(tmp_path / "rollouts.jsonl", [gym_row(turn, **settings) for turn in turns])
        report = json.loads(run(capsys, "verify", path, "--model", SMOL, "--json")[1])
        return [cause["name"] for cause in report["causes"]]

    matching, differing = ({}, SETTINGS) if vllm.mode == "raw_logprobs" else (SETTINGS, {})
    assert causes(**matching) == ["rounding_only"]
    assert causes(**differing)[0] == "temperature_left_out"
