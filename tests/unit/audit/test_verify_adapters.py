"""`verify` on rows of several adapters."""

from dataclasses import replace

import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import prompt, seeded, small_engine
from tests.support.tiny import write_tiny_model
from trueroll.rollouts import Turn, episode_rows

PARAMS = seeded(max_tokens=10)


def row(engine, name):
    [sample] = engine.generate(prompt(5), PARAMS, lora_name=name)
    return episode_rows([Turn.of(sample, PARAMS, engine.info)], episode=str(name))[0]


def test_each_turn_is_scored_with_its_adapter_on_its_base(verify, tiny_model, tmp_path):
    a, b, reloaded = (write_adapter(tmp_path / str(seed), tiny_model, seed) for seed in range(3))
    other = write_tiny_model(tmp_path / "other", seed=1)
    with small_engine(tiny_model, lora_modules={"a": a, "b": b}) as engine:
        rows = [row(engine, name) for name in ("a", None, "b")]
        engine.add_adapter("a", reloaded, replace=True)
        rows.append(row(engine, "a"))
        engine.update_weights(other, version="1")
        rows.append(row(engine, "b"))
    named = [f"--lora-modules={given}" for given in (f"a={a}", f"b={b}", f"a={reloaded}")]
    assert verify(rows, *named, f"--model=1={other}")["verdict"] == "exact"
    assert verify(rows[:4], *(f"--model={path}" for path in (a, b, reloaded)))["verdict"] == "exact"
    report = verify(rows, *named[:2])
    assert (report["verdict"], report["unverified"]) == ("unverified", {"a@default#2": 10, "b@1": 10})
    report = verify(rows[:1], f"--lora-modules=a={b}")
    assert (report["verdict"], report["names"]) == ("failed", ["other_weights"])


@pytest.mark.slow
def test_transformers_scores_another_servers_adapter(verify, tiny_model, tmp_path):
    adapter = write_adapter(tmp_path / "a", tiny_model)
    params = replace(PARAMS, top_k=0, top_p=1)
    with small_engine(tiny_model, dtype="float32", lora_modules={"a": adapter}) as engine:
        [sample] = engine.generate(prompt(5), params, lora_name="a")
        info = replace(engine.info, kind="vllm", arithmetic=None, dtype=None)
    spans = [span._replace(fingerprint=None) for span in sample.weight_versions]
    rows = episode_rows([Turn.of(replace(sample, weight_versions=spans), params, info)], episode="e")
    for given in (f"--lora-modules=a={adapter}", f"--model=a@default={adapter}"):
        report = verify(rows, given, "--scorer=transformers")
        assert report["gap"]["tokens"] == 10
        assert report["gap"]["max"] < 1e-3
