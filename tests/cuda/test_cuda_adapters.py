"""Adapters on a GPU: each has graphs of its own, over matrices that it shares."""

from tests.support.adapters import write_adapter
from tests.support.engines import all_bits, prompt, seeded, small_engine
from trueroll.core import Request


def test_the_base_and_an_adapter_decode_together_with_the_cpus_bits(tiny_model, tmp_path):
    adapters = {"a": write_adapter(tmp_path, tiny_model, targets=("v_proj",))}
    requests = [Request(prompt(4), seeded(max_tokens=3), lora_name=name) for name in (None, "a")]
    results = []
    for device in ("cpu", "cuda"):
        with small_engine(tiny_model, dtype="int16", device=device, lora_modules=adapters) as engine:
            samples = engine.generate(requests)
            results.append((all_bits(samples), [sample.weight_versions for sample in samples]))
    assert results[0] == results[1]
    assert samples[0].logprobs != samples[1].logprobs
