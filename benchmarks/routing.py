"""How often stock transformers picks other experts than the engine does, for the same tokens.

    python benchmarks/routing.py [--model MODEL] [--tokens N] [--threads N]

A choice is one token's set of experts in one layer. The texts come with Python: its language reference, and
the source of argparse.
"""

import argparse
import inspect
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trueroll import Engine, Request, SamplingParams
from trueroll.models import ModelConfig

TEXTS = (topics["specialnames"], inspect.getsource(argparse))
PAIRS = [
    ("transformers bfloat16", "trueroll int16"),
    ("transformers bfloat16", "transformers float32"),
    ("trueroll int16", "transformers float32"),
    ("trueroll float32", "transformers float32"),
]


def our_choices(name, dtype, texts, threads):
    """[tokens, layers with experts, k], for the texts end to end."""
    with Engine(name, dtype=dtype, threads=threads, enable_return_routed_experts=True) as engine:
        params = SamplingParams(max_tokens=1)
        samples = engine.generate([Request(ids, params, return_routed_experts=True) for ids in texts])
    layers = list(ModelConfig.load(name).expert_layers)
    return np.sort(np.concatenate([sample.routing.ids[:, layers] for sample in samples]))


@torch.inference_mode()
def their_choices(name, dtype, texts):
    model, chosen = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)), {}
    for index, spec in ModelConfig.load(name).expert_layers.items():
        experts = model.get_submodule(f"model.layers.{index}.{spec.module}")
        calls = chosen[index] = []
        experts.register_forward_pre_hook(lambda _, inputs, calls=calls: calls.append(inputs[1].numpy()))
    for ids in texts:
        model(torch.tensor([ids]), use_cache=False, logits_to_keep=1)
    return np.sort(np.stack([np.concatenate(calls) for calls in chosen.values()], axis=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=256, help="of each text")
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads or torch.get_num_threads())
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    texts = [tokenizer(text, truncation=True, max_length=flags.tokens)["input_ids"] for text in TEXTS]

    choices = {}
    for dtype in ("int16", "float32"):
        choices[f"trueroll {dtype}"] = our_choices(flags.model, dtype, texts, flags.threads)
    for dtype in ("bfloat16", "float32"):
        choices[f"transformers {dtype}"] = their_choices(flags.model, dtype, texts)
    print("{} tokens, {} layers, {} experts in each choice".format(*choices["trueroll int16"].shape))
    for one, other in PAIRS:
        differs = (choices[one] != choices[other]).any(-1)
        print(
            f"{one} and {other} differ in {differs.sum()} choices ({differs.mean():.2%}), "
            f"and in some layer for {differs.any(-1).mean():.1%} of tokens"
        )


if __name__ == "__main__":
    main()
