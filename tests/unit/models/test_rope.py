"""RoPE's frequencies and factor against those of transformers."""

import copy

import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.families import YARN, family_config
from tests.support.tiny import tiny_config
from trueroll.models import ModelConfig

pytestmark = pytest.mark.slow

LONGROPE = family_config("phi3")["rope_scaling"]


@pytest.mark.parametrize(
    "settings",
    [
        tiny_config(head_dim=128, rope_scaling={"type": "linear", "factor": 2.5}),
        tiny_config("qwen2", head_dim=128, rope_theta=1e6, rope_scaling={"type": "yarn", "factor": 4}),
        tiny_config(head_dim=64, rope_scaling=YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}),
        tiny_config("mistral", rope_parameters=YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}),
        tiny_config(rope_scaling=YARN | {"mscale": 0.7, "factor": None}),
        tiny_config(rope_scaling=YARN | {"attention_factor": 0.9}, original_max_position_embeddings=100),
        tiny_config(rope_scaling=YARN | {"original_max_position_embeddings": 4}),
        family_config("qwen3_5", head_dim=256, rope_scaling=YARN),
        family_config("phi3"),
        family_config("phi3", rope_scaling=LONGROPE | {"factor": 16}),
    ],
)
def test_scaled_rope_is_that_of_transformers(settings):
    theirs = AutoConfig.for_model(**copy.deepcopy(settings))
    frequencies, factor = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs)
    for spec in ModelConfig.from_dict(settings).attention_layers.values():
        np.testing.assert_allclose(spec.rope_frequencies, frequencies, rtol=3e-6)  # Theirs are in float32.
        assert spec.rope_factor == pytest.approx(factor, rel=1e-12)


def test_yarn_lengthens_the_context_and_longrope_ends_where_its_factors_would_change():
    def longest(settings):
        return ModelConfig.from_dict(settings).max_position_embeddings

    assert longest(tiny_config(rope_scaling={"type": "yarn", "factor": 4})) == 4 * 2048
    assert longest(family_config("phi3")) == 2048
    assert (
        longest(family_config("phi3", rope_scaling=LONGROPE | {"short_factor": LONGROPE["long_factor"]}))
        == 8192
    )
