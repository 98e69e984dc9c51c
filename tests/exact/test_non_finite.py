"""A NaN or an infinity fails its own request, or its update, and nothing else."""

import asyncio

import numpy as np
import pytest

from tests.support.engines import all_bits, prompt, seeded, small_engine
from tests.support.families import family_folder, family_tensors
from tests.support.tiny import tiny_config, tiny_tensors, write_tiny_model
from trueroll import Request
from trueroll.core import BackendError, ModelError
from trueroll.core.arithmetic import DTYPES
from trueroll.devices import Batch
from trueroll.devices.cpu import available_isas

POISON = 1
LAYER = "model.layers.0"
CLEAR = seeded(logit_bias={POISON: -100}, max_tokens=8, n=2)
SOUND = [Request(prompt(length), CLEAR) for length in (1, 20, 33, 70)]
SPOILT = [
    Request([*prompt(70), POISON, *prompt(70, 1)], CLEAR),  # Its first pages serve the sound ones too.
    Request(prompt(20), seeded(logit_bias={POISON: 100}, n=2)),  # Fails once it is decoding.
]
POOL = 256


def overflowing(where):
    """Finite weights, with a dimension that only POISON has, on which the first layer overflows."""
    tensors = tiny_tensors(tiny_config(), dtype=np.float32)
    table = tensors["model.embed_tokens.weight"]
    table[:, 0] = table[POISON] = 0
    table[POISON, 0] = 1
    tensors[f"{LAYER}.input_layernorm.weight"][0] = 3e38 if where == "norm" else 1e30
    if where != "norm":
        for name in ("q_proj", "k_proj", "v_proj"):
            tensors[f"{LAYER}.self_attn.{name}.weight"][:, 0] = 0
        tensors[f"{LAYER}.self_attn.{where}.weight"][0, 0] = 1e10
    return tensors


def check_only_the_spoilt_fail(engine):
    async def together(engine, requests):
        return await asyncio.gather(*map(engine.complete, requests), return_exceptions=True)

    def check_sound(groups):
        assert all_bits([sample for group in groups for sample in group]) == expected

    expected = all_bits(engine.generate(SOUND))
    asyncio.run(engine.reset_prefix_cache())

    for _ in range(2):  # Cold, and then on cached pages.
        results = asyncio.run(together(engine, SPOILT + SOUND))
        assert all(isinstance(error, BackendError) and "NaN" in str(error) for error in results[:2])
        check_sound(results[2:])

    # The slots past a sequence's end now hold poison, whichever pages it is given.
    asyncio.run(engine.reset_prefix_cache())
    with pytest.raises(BackendError, match="NaN"):
        engine.generate([POISON] * (POOL - 1), seeded(max_tokens=1))
    check_sound(engine.generate(request) for request in SOUND)
    assert engine.stats().kv_tokens_used == 0


@pytest.mark.parametrize("where", ["norm", "q_proj", "k_proj", "v_proj"])
@pytest.mark.parametrize(
    ("dtype", "isa"), [("bfloat16", None), ("float32", None), *(("int16", isa) for isa in available_isas())]
)
def test_an_overflow_fails_its_request_and_leaves_no_trace_in_the_pages(tiny_model, dtype, isa, where):
    with small_engine(tiny_model, dtype=dtype, isa=isa, kv_cache_tokens=POOL) as engine:
        engine.update_weights(overflowing(where))
        check_only_the_spoilt_fail(engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "where",
    [
        "linear_attn.in_proj_qkvz.weight",
        "linear_attn.in_proj_ba.weight",
        "mlp.gate.weight",
        "mlp.experts.gate_up_proj",
        "mlp.shared_expert_gate.weight",
    ],
)
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_an_overflow_in_a_state_a_router_or_a_gate_fails_only_its_request(dtype, where):
    tensors = {name: tensor.astype(np.float32) for name, tensor in family_tensors("qwen3_next").items()}
    table = tensors["model.embed_tokens.weight"]
    table[:, 0] = table[POISON] = tensors[f"{LAYER}.linear_attn.out_proj.weight"][0] = 0
    table[POISON, 0] = 1
    for name, tensor in tensors.items():
        if name.startswith(LAYER) and tensor.shape[-1] == table.shape[1]:
            tensor[..., 0] = 1e30 if name.endswith("layernorm.weight") else 0
    tensors[f"{LAYER}.{where}"][..., 0, 0] = -1e10  # A sigmoid or a softmax would make a sound 0 of this.
    with small_engine(family_folder("qwen3_next"), dtype=dtype, kv_cache_tokens=POOL) as engine:
        engine.update_weights(tensors)
        check_only_the_spoilt_fail(engine)


@pytest.mark.parametrize("where", ["k_proj", "v_proj"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_poison_in_the_page_that_stands_for_those_behind_a_window_is_not_seen(tmp_path, dtype, where):
    def run(*sequences):
        tokens, starts, pages = zip(*sequences, strict=True)
        counts = [len(one) for one in tokens]
        arrays = np.concatenate(tokens), starts, counts, [1] * len(counts), pages
        outputs = device.forward(model, cache, Batch(*(np.array(one, np.int32) for one in arrays)))
        return device.sampler.download(device.logits(model, outputs))[-1].tobytes()

    folder = write_tiny_model(tmp_path, model_type="mistral", sliding_window=20)
    with small_engine(folder, dtype=dtype) as engine:
        engine.update_weights(overflowing(where))
        model, device, size = engine.model, engine.model.device, engine.model.page_size
        cache, end = device.new_cache(model, 6, 6, 1), 2 * size + 1
        run(([POISON] * end, 0, [0, 1, 2]), (prompt(end), 0, [3, 4, 5]))
        expected = run(([7], end, [3, 4, 5]))
        assert run(([7], end, [0, 4, 5])) == expected
        assert run(([7], size, [0, 1, 2]), ([7], end, [0, 4, 5])) == expected  # The two seem to share it.


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fault_in_any_tensor_or_adapter_fails_only_its_update(tiny_model, dtype):
    sound = tiny_tensors(tiny_config(), seed=1, dtype=np.float32)
    with small_engine(tiny_model, dtype=dtype) as engine:
        before = engine.generate(SOUND)
        for place, (name, tensor) in enumerate(sound.items()):
            spoilt = tensor.copy()
            spoilt.flat[-1] = (np.nan, np.inf, -np.inf)[place % 3]
            with pytest.raises(ModelError, match=f"NaN or an infinity in {name}"):
                engine.update_weights(sound | {name: spoilt})
        a, b = np.full((1, 72), 1e30, np.float32), np.full((203, 1), 1e30, np.float32)
        with pytest.raises(ModelError, match="NaN or an infinity in lm_head"):
            engine.update_weights(sound, adapters={"lm_head.weight": (a, b, 1.0)})
        assert all_bits(engine.generate(SOUND)) == all_bits(before)
