"""A group of 8 samples on one image, beside transformers' `generate`.

    python benchmarks/images.py [--their-dtype float32] [--no-splitting] [--quick]

The two sides take turns, and each round has a new image, so nothing is cached. Both start from the picture
and the message, and give 8 samples with their logprobs. transformers is called as it comes, with
`num_return_sequences`, so it prefills the prompt for each sample. The figure is the median of the ratios.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from trueroll import Engine, SamplingParams
from trueroll.host.model_files import ModelFiles

GROUP, TOP_K, TOP_P = 8, 50, 0.95
QUESTION = {"type": "text", "text": "Describe this picture."}


def picture(seed):
    """640 x 480 pixels of smooth colour."""
    corners = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return PIL.Image.fromarray(corners).resize((640, 480))


def messages(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}, QUESTION]}]


def without_splitting(model, folder):
    """The same SmolVLM, which now sees an image as one tile."""
    files = ModelFiles(model)
    for name in (
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.json",
        "processor_config.json",
    ):
        (folder / name).symlink_to(files.require(name))
    settings = files.read_json("preprocessor_config.json") | {"do_image_splitting": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


def ours(model, flags):
    engine = Engine(model, dtype=flags.dtype, threads=flags.threads)
    params = SamplingParams(n=GROUP, top_k=TOP_K, top_p=TOP_P, max_tokens=flags.new_tokens, ignore_eos=True)

    def generate(image):
        samples = engine.generate(messages(image), params)
        return list(samples[0].prompt_token_ids), [sample.logprobs for sample in samples]

    return generate


def theirs(model, flags):
    torch.set_num_threads(flags.threads)
    processor = AutoProcessor.from_pretrained(model)
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=flags.their_dtype)
    stock.generation_config.eos_token_id = stock.generation_config.max_length = None

    @torch.inference_mode()
    def generate(image):
        inputs = processor.apply_chat_template(
            messages(image), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        result = stock.generate(
            **inputs,
            do_sample=True,
            top_k=TOP_K,
            top_p=TOP_P,
            num_return_sequences=GROUP,
            max_new_tokens=flags.new_tokens,
            output_scores=True,
            return_dict_in_generate=True,
        )
        logprobs = stock.compute_transition_scores(result.sequences, result.scores, normalize_logits=True)
        return inputs["input_ids"][0].tolist(), logprobs.tolist()

    return generate


def one_round(sides, image, new_tokens):
    """The prompt's length, and each side's seconds."""
    prompts, seconds = [], []
    for generate in sides:
        start = time.perf_counter()
        prompt, logprobs = generate(image)
        seconds.append(time.perf_counter() - start)
        prompts.append(prompt)
        assert np.shape(logprobs) == (GROUP, new_tokens), "a side has done less work"
    assert prompts[0] == prompts[1], "the two sides have read different prompts"
    return len(prompts[0]), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="int16")
    parser.add_argument(
        "--their-dtype", default="bfloat16", help="float32 is faster on a CPU without bfloat16"
    )
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-splitting", action="store_true", help="one tile, in place of SmolVLM's 13")
    parser.add_argument("--quick", action="store_true", help="a smoke test")
    flags = parser.parse_args()
    if flags.quick:
        flags.no_splitting, flags.new_tokens, flags.rounds = True, 2, 1

    with tempfile.TemporaryDirectory() as folder:
        model = without_splitting(flags.model, Path(folder)) if flags.no_splitting else flags.model
        sides, ratios = [ours(model, flags), theirs(model, flags)], []
        if not flags.quick:
            one_round(sides, picture(0), flags.new_tokens)  # To warm up.
        print("round  prompt  trueroll s  transformers s  ratio")
        for number in range(1, flags.rounds + 1):
            length, (our_seconds, their_seconds) = one_round(sides, picture(number), flags.new_tokens)
            ratios.append(their_seconds / our_seconds)
            print(f"{number:5}  {length:6}  {our_seconds:10.2f}  {their_seconds:14.2f}  {ratios[-1]:5.2f}")
    print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
