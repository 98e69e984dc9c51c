"""The forward pass against transformers, and its independence of how tokens are batched and paged."""

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import SMOL, write_tiny_model
from trueroll.core.arithmetic import DTYPES, Arithmetic
from trueroll.devices import Batch, Model
from trueroll.devices.cpu import CpuDevice, Kernels, available_isas

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "llama, biases, fp32": {"attention_bias": True, "mlp_bias": True, "dtype": np.float32},
    "llama, Llama 3 RoPE, fp16": {"rope_scaling": LLAMA3, "dtype": np.float16},
    "llama, rope_parameters": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "num_key_value_heads": 6},
    "mistral": {"sliding_window": 20},
    "qwen2": {},
    "qwen2, sliding": {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
    "qwen3": {"head_dim": 40, "num_key_value_heads": 1, "dtype": ml_dtypes.bfloat16},
}


def load(folder, dtype, kernels):
    return Model.load(folder, Arithmetic.of(dtype), CpuDevice(kernels))


def step(model, cache, *sequences):
    """Each sequence is (ids, start, outputs, pages)."""
    ids, starts, outputs, tables = zip(*sequences, strict=True)
    width = max(map(len, tables))
    pages = [[*table, *[-1] * (width - len(table))] for table in tables]
    arrays = (np.concatenate(ids), starts, [len(part) for part in ids], outputs, pages)
    batch = Batch(*(np.array(values, np.int32) for values in arrays))
    return model.device.logits(model, model.device.forward(model, cache, batch))


def whole(model, ids):
    pages = -(-len(ids) // model.page_size)
    return step(model, model.device.new_cache(model, pages, pages, 1), (ids, 0, len(ids), range(pages)))


def our_logprobs(folder, dtype, ids):
    model = load(folder, dtype, Kernels())
    return model.device.kernels.log_softmax(whole(model, ids))


def their_logprobs(folder, dtype, ids):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].float().log_softmax(-1).numpy()


def check_against_transformers(folder, ids):
    truth = their_logprobs(folder, torch.float32, ids)
    exact = our_logprobs(folder, "float32", ids)
    assert abs(exact - truth).max() < 1e-3  # Both are float32, summed in different orders.
    assert exact.argmax(-1).tolist() == truth.argmax(-1).tolist()
    ours = {dtype: our_logprobs(folder, dtype, ids) for dtype in ("bfloat16", "int16")}
    theirs = their_logprobs(folder, torch.bfloat16, ids)
    for name, logprobs in {"float32": exact, **ours, "their bfloat16": theirs}.items():
        print(f"{name}: mean {abs(logprobs - truth).mean():.2g}, largest {abs(logprobs - truth).max():.2g}")
    for logprobs in ours.values():
        assert 0 < abs(logprobs - truth).mean() < abs(theirs - truth).mean()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_agrees_with_transformers(tmp_path, name):
    folder = write_tiny_model(tmp_path, name.partition(",")[0], **ARCHITECTURES[name])
    check_against_transformers(folder, np.random.default_rng(0).integers(0, 203, 150).tolist())


@pytest.mark.slow
def test_the_real_model_agrees_with_transformers():
    from transformers import AutoTokenizer

    question = "A train leaves at 9:15 and covers 84 km at 56 km/h. When does it arrive? Explain each step."
    answer = "The trip takes 84 / 56 = 1.5 hours, which is 90 minutes, so the train arrives at 10:45."
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    check_against_transformers(
        SMOL, AutoTokenizer.from_pretrained(SMOL).apply_chat_template(chat)["input_ids"]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", available_isas())
def test_shared_pages_chunks_and_stale_slots_leave_no_trace(tiny_model, dtype, isa):
    rng = np.random.default_rng(1)
    tails = [rng.integers(0, 203, 40).tolist() for _ in range(11)]
    plain = load(tiny_model, dtype, Kernels(1, "portable"))
    prompt = rng.integers(0, 203, 2 * plain.page_size + 5).tolist()
    expected = np.stack([whole(plain, prompt + tail)[len(prompt) :] for tail in tails])

    model = load(tiny_model, dtype, Kernels(3, isa))
    cache = model.device.new_cache(model, 32, 32, 1)
    step(model, cache, (rng.integers(0, 203, 32 * model.page_size), 0, 0, range(32)))
    for start in range(0, len(prompt), 7):
        step(model, cache, (prompt[start : start + 7], start, 0, [9, 4, 0]))
    tables = [[9, 4, 10 + 2 * index, 11 + 2 * index] for index in range(len(tails))]
    for table in tables:
        cache.copy("pages", 0, table[2])
    for start, end in [(0, 1), (1, 2), (2, 5), (5, 26), (26, 27), (27, 28), (28, 30), (30, 40)]:
        pairs = zip(tails, tables, strict=True)
        batch = [(tail[start:end], len(prompt) + start, end - start, table) for tail, table in pairs]
        assert step(model, cache, *batch).tobytes() == expected[:, start:end].tobytes()


@pytest.mark.parametrize(
    "sequence",
    [
        ([203], 0, 1, [0]),
        ([-1], 0, 1, [0]),
        ([1], 0, 1, [2]),
        ([1], 0, 1, [-1]),
        ([1], 32, 1, [0]),
        ([1], -1, 1, [0]),
        ([1], 2**31 - 1, 1, [0]),
        ([1], 0, 2, [0]),
    ],
)
def test_indices_are_checked_at_the_boundary(tiny_model, sequence):
    model = load(tiny_model, "bfloat16", Kernels(1))
    with pytest.raises(ValueError, match=r"out of|outside|too short|more outputs"):
        step(model, model.device.new_cache(model, 2, 2, 1), sequence)
