"""A prompt that is too long is told of a setting only if that setting can raise the limit."""

import pytest

from tests.support.engines import prompt, seeded, small_engine
from tests.support.families import family_folder
from tests.support.served import serving
from trueroll.core import ContextLengthError
from trueroll.devices import base


def refusal_of(engine, length):
    with pytest.raises(ContextLengthError, match=r"^This model's maximum context length is") as caught:
        engine.generate(prompt(length))
    return str(caught.value)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ({}, "Shorten it."),
        ({"max_model_len": 2048}, "Shorten it."),
        ({"max_model_len": 100}, "raise --max-model-len (at most 2048)."),
        ({"kv_cache_tokens": 64}, "raise --kv-cache-tokens (at most"),
    ],
)
def test_the_engine_and_the_server_name_the_setting_that_binds(flags, remedy):
    """Like Phi-4-mini's, this model's limit is below the max_position_embeddings in its config."""
    with small_engine(family_folder("phi3"), **flags) as engine, serving(engine) as server:
        assert remedy in refusal_of(engine, 3000)
        reply = server.http.post("/v1/completions", json={"prompt": prompt(3000)})
        assert (reply.status_code, remedy in reply.text) == (400, True)


def test_a_pool_is_raised_as_far_as_memory_goes_and_then_memory_is_named(tiny_model, monkeypatch):
    with small_engine(tiny_model) as engine:
        room = base.Room(200 * engine.model.kv_bytes_per_token, "the container's limit")
    monkeypatch.setattr(base, "available_memory", lambda: room)
    with small_engine(tiny_model) as engine:
        assert refusal_of(engine, 150).endswith("raise --kv-cache-tokens (at most 200).")
    with small_engine(tiny_model, kv_cache_tokens=200) as engine:
        assert len(engine.generate(prompt(150), seeded(max_tokens=1))) == 1
        assert refusal_of(engine, 250).endswith("raise the container's limit.")
