"""Digests of seeded rollouts, which every CPU must reproduce.

    python -m tests.exact.digests           check the tiny models on the instruction set in TRUEROLL_ISA
    python -m tests.exact.digests --real    and SmolLM2-135M-Instruct
    python -m tests.exact.digests --images  and the tiny models with a vision tower, which need Pillow
    python -m tests.exact.digests --real --images --pin

Pin only a new model or a new Arithmetic: where a digest changes, stored rollouts stop verifying.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.engines import small_engine
from tests.support.families import FAMILIES, family_folder
from tests.support.tiny import LONG, SMOL, write_tiny_model
from trueroll import SamplingParams
from trueroll.core.arithmetic import DTYPES

PINS = Path(__file__).with_suffix(".json")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {
    "llama": {"model_type": "llama"},
    "llama3": {"model_type": "llama", "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 40},
    "qwen2": {"model_type": "qwen2", "dtype": np.float32},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "long": LONG,
}
TINY_CASES = [(name, dtype) for name in TINY for dtype in DTYPES if name != "long" or dtype == "int16"]
TINY_CASES += [(name, dtype) for name in FAMILIES for dtype in ("int16", "float32")]
REAL_CASES = [("real", dtype) for dtype in DTYPES]
IMAGE_CASES = [
    (f"{name} with images", dtype)
    for name in ("idefics3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    for dtype in ("int16", "float32")
]
IMAGE_CASES += [("idefics3 with images", "bfloat16")]
PROMPT_LENGTHS = {"real": (35, 9, 1, 6, 4), "long": (1000, 1060, 1, 64, 20)}  # A segment ends at 1,024.
PROMPT_LENGTHS |= dict.fromkeys(FAMILIES, (75, 60, 1, 6, 4))  # Short, since emulated CPUs run them too.
SETTINGS = (
    {"top_k": 50, "top_p": 0.95, "n": 3},
    {"temperature": 1.3, "prompt_logprobs": 0},
    {"temperature": 0, "logprobs_mode": "raw_logits"},
    {"temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"top_k": 20, "top_p": 0.8, "presence_penalty": 0.5, "logit_bias": {7: 2.5}, "convention": "sglang"},
)


def digest(name, dtype, isa=None):
    """Of the ids, logprobs and masks of a few rollouts. `name` is a key of TINY or FAMILIES, or "real"."""
    if (name, dtype) in IMAGE_CASES:
        return image_digest(name.removesuffix(" with images"), dtype, isa)
    with tempfile.TemporaryDirectory() as folder:
        if name in TINY:
            model = write_tiny_model(folder, **TINY[name])
        else:
            model = SMOL if name == "real" else family_folder(name)
        with small_engine(model, dtype=dtype, isa=isa, threads=None) as engine:
            lengths, new = PROMPT_LENGTHS.get(name, (97, 33, 1, 64, 20)), 40 if name in TINY else 6
            prompts = [[(3 + 7 * i * i + length) % 200 for i in range(length)] for length in lengths]
            params = [
                SamplingParams(seed=seed, max_tokens=new, ignore_eos=True, **settings)
                for seed, settings in enumerate(SETTINGS)
            ]
            return _digest_of(engine.generate(prompts, params))


def image_digest(name, dtype, isa):
    """Also of the fingerprints, and of the resized pixels. The last prompt is text."""
    from tests.support.images import png
    from tests.support.towers import image_prompt, tower_folder

    prompts = [image_prompt(name, [5, 6], png(0, 90, 50), [7], png(1, 16, 40), [8]), [5, 6, 7, 8]]
    with small_engine(tower_folder(name), dtype=dtype, isa=isa, threads=None) as engine:
        samples = engine.generate(
            prompts, SamplingParams(seed=0, max_tokens=6, ignore_eos=True, **SETTINGS[0])
        )
    names = [sample.weight_versions[0].fingerprint for sample in samples]
    names += [span.pixels_digest for span in samples[0].prompt_images]
    return _digest_of(samples, " ".join(names))


def _digest_of(samples, names=""):
    total = hashlib.sha256(names.encode())
    for sample in samples:
        scored = [entry.chosen.logprob for entry in sample.prompt_logprobs or () if entry]
        total.update(json.dumps([sample.token_ids, sample.sampling_mask]).encode())
        total.update(np.array([*sample.logprobs, *sample.drawn_logprobs, *scored], "<f4").tobytes())
    return total.hexdigest()[:32]


def pinned():
    return json.loads(PINS.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help="also run the real model")
    parser.add_argument("--images", action="store_true", help="also run the towers")
    parser.add_argument("--dtype", choices=DTYPES, help="only this one")
    parser.add_argument("--pin", action="store_true", help="write what this machine computes")
    flags = parser.parse_args()
    pins, differs = pinned(), False
    for name, dtype in (
        TINY_CASES + (REAL_CASES if flags.real else []) + (IMAGE_CASES if flags.images else [])
    ):
        if flags.dtype not in (None, dtype):
            continue
        key, found = f"{name} {dtype}", digest(name, dtype)
        differs |= found != pins.get(key)
        print(f"{key:20} {found} {'ok' if found == pins.get(key) else f'DIFFERS from {pins.get(key)}'}")
        pins[key] = found
    if flags.pin:
        PINS.write_text(json.dumps(pins, indent=2) + "\n")
    return int(differs and not flags.pin)


if __name__ == "__main__":
    sys.exit(main())
