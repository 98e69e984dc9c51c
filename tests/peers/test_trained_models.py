"""The newer families on trained weights. It downloads 6 GB and needs 12 GB of memory.

TRUEROLL_TRAINED_MODELS=1 pytest -s tests/peers/test_trained_models.py
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.commands import run_main
from trueroll import Engine

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TRUEROLL_TRAINED_MODELS"), reason="set TRUEROLL_TRAINED_MODELS=1"),
    pytest.mark.parametrize(
        "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"]
    ),
]
TASKS = Path(__file__).parents[2] / "examples" / "tasks.jsonl"
CHAT = [
    {"role": "user", "content": "A train leaves at 9:15 and covers 84 km at 56 km/h. When does it arrive?"},
    {"role": "assistant", "content": "The trip takes 84 / 56 = 1.5 hours, so the train arrives at 10:45."},
]


def our_logprobs(model, dtype, ids):
    with Engine(model, dtype=dtype, max_model_len=512, skip_tokenizer_init=True) as engine:
        logits = np.vstack([chunk.copy() for chunk in engine.logits(ids[:1], ids[1:])])
    return torch.from_numpy(logits).double().log_softmax(-1)


@torch.inference_mode()
def their_logprobs(model, ids):
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return theirs(torch.tensor([ids[:-1]]), use_cache=False).logits[0].double().log_softmax(-1)


def test_float32_is_within_a_thousandth_of_transformers(model):
    ids = AutoTokenizer.from_pretrained(model).apply_chat_template(CHAT)["input_ids"]
    truth = their_logprobs(model, ids)
    gaps = {dtype: abs(our_logprobs(model, dtype, ids) - truth) for dtype in ("float32", "int16")}
    for dtype, gap in gaps.items():
        print(
            f"{model} in {dtype}, {list(gap.shape)} logprobs: mean {gap.mean():.2g}, largest {gap.max():.2g}"
        )
    assert gaps["float32"].max() < 1e-3


def test_collect_then_verify_is_exact(model, tmp_path, capsys):
    tasks, out = tmp_path / "tasks.jsonl", tmp_path / "rollouts.jsonl"
    tasks.write_text("".join(TASKS.read_text().splitlines(keepends=True)[:2]))
    flags = ["-n", 4, "--top-k", 50, "--max-tokens", 24, "--seed", 0]
    flags += ["--enable-return-routed-experts"] if "granite" in model else []
    status, _, errors = run_main(capsys, "collect", tasks, "--model", model, "--out", out, *flags)
    assert status == 0, errors

    status, printed, errors = run_main(capsys, "verify", out, "--model", model, "--json")
    print(printed)
    report = json.loads(printed)
    assert (status, report["verdict"], report["rows"]) == (0, "exact", 8), errors
