"""How often stock transformers picks other experts than the engine does, for the same tokens.

    python benchmarks/routing.py [--model MODEL] [--tokens N] [--threads N]

A choice is one token's set of experts in one layer. The distance is the mean |difference| of the logprobs of
a text's own tokens. The texts are Python's language reference, the source of argparse, and a short chat.
"""

import argparse
import inspect
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trueroll import Engine, SamplingParams
from trueroll.models import ModelConfig

TEXTS = (topics["specialnames"], inspect.getsource(argparse))
CHAT = [
    {"role": "system", "content": "You are a careful tutor. Show each step."},
    {"role": "user", "content": "A train leaves at 9:15 and covers 84 km at 56 km/h. When does it arrive?"},
    {"role": "assistant", "content": "The trip takes 84 / 56 = 1.5 hours, so the train arrives at 10:45."},
]
PAIRS = [
    ("transformers bfloat16", "trueroll int16"),
    ("transformers bfloat16", "transformers float32"),
    ("trueroll int16", "transformers float32"),
    ("trueroll float32", "transformers float32"),
]


class Run(NamedTuple):
    choices: np.ndarray  # [tokens, layers with experts, k], for the texts end to end.
    logprobs: list[np.ndarray]  # For each text.


def run_ours(name, dtype, texts, threads):
    with Engine(name, dtype=dtype, threads=threads, enable_return_routed_experts=True) as engine:
        samples = engine.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    layers = list(ModelConfig.load(name).expert_layers)
    return Run(
        np.sort(np.concatenate([sample.routing.ids[:, layers] for sample in samples])),
        [np.array([entry.chosen.logprob for entry in sample.prompt_logprobs[1:]]) for sample in samples],
    )


@torch.inference_mode()
def run_theirs(name, dtype, texts):
    model, chosen, logprobs = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)), {}, []
    for index, spec in ModelConfig.load(name).expert_layers.items():
        experts = model.get_submodule(f"model.layers.{index}.{spec.module}")
        calls = chosen[index] = []
        experts.register_forward_pre_hook(lambda _, inputs, calls=calls: calls.append(inputs[1].numpy()))
    for ids in texts:
        logits = model(torch.tensor([ids]), use_cache=False).logits[0].float()
        logprobs.append(logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy())
    return Run(np.sort(np.stack([np.concatenate(calls) for calls in chosen.values()], axis=1)), logprobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=128, help="of each text")
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads or torch.get_num_threads())
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    texts = [tokenizer(text, truncation=True, max_length=flags.tokens)["input_ids"] for text in TEXTS]
    texts.append(tokenizer.apply_chat_template(CHAT)["input_ids"])

    runs = {}
    for dtype in ("int16", "float32"):
        runs[f"trueroll {dtype}"] = run_ours(flags.model, dtype, texts, flags.threads)
    for dtype in ("bfloat16", "float32"):
        runs[f"transformers {dtype}"] = run_theirs(flags.model, dtype, texts)
    print("{} tokens, {} layers, {} experts in each choice".format(*runs["trueroll int16"].choices.shape))
    for names in PAIRS:
        one, other = (runs[name] for name in names)
        differs = (one.choices != other.choices).any(-1)
        distances = [abs(a - b).mean() for a, b in zip(one.logprobs, other.logprobs, strict=True)]
        print(
            f"{' and '.join(names)}: {differs.mean():.2%} of choices differ, {differs.any(-1).mean():.1%} of "
            f"tokens have one that does; distances {', '.join(f'{distance:.2g}' for distance in distances)}"
        )


if __name__ == "__main__":
    main()
