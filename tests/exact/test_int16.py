"""What is particular to int16: its definition, its segments of 1,024 keys, and its limits."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.engines import all_bits, prompt, seeded, small_engine
from tests.support.reference import ReferenceOps
from tests.support.tiny import LONG, tiny_config, tiny_tensors, write_tiny_model
from tests.support.training import load, placed_policy, same_bits
from trueroll import Request
from trueroll.core import ModelError
from trueroll.devices.cpu import available_isas
from trueroll.models import ModelConfig, decoder
from trueroll.models.weights import output_layer
from trueroll.train import ExactPolicy, RolloutBatch


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        pytest.param(LONG, 1100, marks=pytest.mark.slow),
        ({"model_type": "llama", "attention_bias": True, "mlp_bias": True}, 70),
        ({"model_type": "qwen3", "tie_word_embeddings": True}, 70),
        ({"model_type": "qwen3", "num_attention_heads": 128, "num_key_value_heads": 1, "head_dim": 2}, 70),
    ],
    ids=["long", "biases", "head norms", "most queries"],
)
def test_a_whole_model_gives_the_references_logits(tmp_path, settings, length):
    folder, ids = write_tiny_model(tmp_path, dtype=np.float32, **settings), prompt(length)
    config = ModelConfig.load(folder)
    ops = ReferenceOps(config, tiny_tensors(tiny_config(**settings), dtype=np.float32), ids[:-1])
    expected = ops.linear(decoder.forward(ops, config), output_layer(config))
    for isa in available_isas():
        with small_engine(folder, dtype="int16", isa=isa) as engine:
            assert np.vstack([*engine.logits(ids[:1], ids[1:])]).tobytes() == expected.tobytes(), isa


# ---- A segment's edge ----

SHARED = prompt(1100)
REPETITIVE = {"logit_bias": {5: 15, 6: 15}}  # So that guesses are both right and wrong.
# Groups that decode over the edge, that fork on it, and that share pages past it.
REQUESTS = [Request(SHARED[:length], seeded(n=3, **REPETITIVE)) for length in (1000, 1024, 1100)]
SINGLES = [replace(r, params=replace(r.params, n=1), sample_index=i) for r in REQUESTS for i in range(3)]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("long"), **LONG)


@pytest.fixture(scope="module")
def alone(long_model):
    with small_engine(
        long_model, dtype="int16", enable_prefix_caching=False, max_num_batched_tokens=2048
    ) as e:
        return [e.generate(request)[0] for request in SINGLES]


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize(
    ("flags", "counter"),
    [
        ({"threads": 3}, "cached_tokens"),
        ({"max_num_batched_tokens": 37, "kv_cache_tokens": 1216, "max_model_len": 1152}, "preemptions"),
        ({"speculative_tokens": 11, "max_num_seqs": 2}, "accepted_tokens"),
    ],
    ids=["shared", "chunked and preempted", "speculated"],
)
def test_a_batch_over_the_edge_equals_each_sample_alone(long_model, alone, isa, flags, counter):
    with small_engine(long_model, dtype="int16", isa=isa, **flags) as engine:
        assert all_bits(engine.generate(REQUESTS)) == all_bits(alone)
        assert getattr(engine.stats(), counter) > 0


def test_scoring_and_the_policy_equal_decoding_over_the_edge(long_model, alone):
    with small_engine(long_model, dtype="int16") as engine:
        scored = engine.score_batch(zip(SINGLES, [sample.token_ids for sample in alone], strict=True))
    assert all_bits(scored) == all_bits(alone)
    batch = RolloutBatch.from_samples(alone[::3], SINGLES[0].params, packed=True)
    assert same_bits(placed_policy(load(long_model), "int16")(batch).logprobs, batch.logprobs)


# ---- Limits ----


def write_heads(folder, heads, dim):
    return write_tiny_model(folder, "qwen3", num_attention_heads=heads, num_key_value_heads=1, head_dim=dim)


@pytest.mark.parametrize(("heads", "dim"), [(1, 256), (128, 2)])
def test_heads_at_the_limits_are_exact(tmp_path, heads, dim):
    folder, params = write_heads(tmp_path, heads, dim), seeded(n=2, max_tokens=6)
    with small_engine(folder, dtype="int16") as engine:
        batch = RolloutBatch.from_samples(engine.generate(prompt(62), params), params)
    assert same_bits(placed_policy(load(folder), "int16")(batch).logprobs, batch.logprobs)


@pytest.mark.parametrize(
    ("heads", "dim", "message"),
    [(1, 258, "head_dim = 258, and int16 takes at most 256"), (129, 2, "heads = 129, and int16 .* 128")],
)
def test_heads_past_them_are_refused_at_load(tmp_path, heads, dim, message):
    folder = write_heads(tmp_path, heads, dim)
    with pytest.raises(ModelError, match=message):
        small_engine(folder, dtype="int16")
    with pytest.raises(ModelError, match=message):
        ExactPolicy(load(folder), "int16")
    with small_engine(folder, dtype="bfloat16") as engine:
        assert len(engine.generate(prompt(3), seeded(max_tokens=2))[0].token_ids) == 2
