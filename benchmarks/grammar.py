"""What a JSON schema costs the engine: its speed with the grammar, over its speed without, in turns.

    python benchmarks/grammar.py [--rounds N]

The schema is a list that never closes within the samples' length, so both sides draw equally many tokens.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace

from trueroll import Engine, SamplingParams
from trueroll.core import Grammar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = Grammar("json_schema", json.dumps({"type": "array", "items": PERSON, "minItems": 20}))
PLACES = ["a ship", "a bakery", "an orchestra", "a hospital"]
PROMPTS = [[{"role": "user", "content": f"List the people of {place}, as JSON."}] for place in PLACES]
FILTERS = {"top-k 50, top-p 0.95": {"top_k": 50, "top_p": 0.95}, "no filter": {}}


def seconds(engine, params):
    started = time.perf_counter()
    samples = engine.generate(PROMPTS, params)
    assert all(len(sample.token_ids) == params.max_tokens for sample in samples), "a sample is short"
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with Engine(MODEL) as engine:
        for name, settings in FILTERS.items():
            params = SamplingParams(n=8, max_tokens=64, **settings)
            ratios = [
                seconds(engine, replace(params, seed=seed, ignore_eos=True))
                / seconds(engine, replace(params, seed=seed, grammar=SCHEMA))
                for seed in range(rounds + 1)
            ]
            print(f"{name:22} {statistics.median(ratios[1:]):.2f} of the speed without a grammar")
