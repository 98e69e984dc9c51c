"""`python -m tests.support.vllm_check MODEL real|stand-ins`: vLLM processors equal their native twins."""

import sys
from dataclasses import replace

import numpy as np

from tests.support.engines import all_bits, prompt, seeded, small_engine
from trueroll import Request
from trueroll.sampling import AdapterLogitsProcessor

model, kind = sys.argv[1:]


class Native(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params):
        def ban(output_ids, row):
            row[(params.extra_args["ban"] + sum(output_ids)) % 4 :: 4] = -np.inf
            return row

        return ban


def run(requests, *names):
    processors = [
        f"tests.support.vllm_processors:{name}" if isinstance(name, str) else name for name in names
    ]
    flags = {"kv_cache_tokens": 192, "max_num_seqs": 5, "max_num_batched_tokens": 8}
    with small_engine(model, logits_processors=processors, **flags) as engine:
        samples = engine.generate(requests)
        assert engine.stats().preemptions
    return all_bits(samples)


def crowd(settings):
    params = [seeded(n=1 + i % 3, max_tokens=90 - 9 * i, temperature=0.8, ignore_eos=False) for i in range(8)]
    return [Request(prompt(50 + 2 * i, i), replace(own, **settings(i))) for i, own in enumerate(params)]


def built_in_settings(i):
    return [{"logit_bias": {2: 3.5, 9: 2}, "min_tokens": 20}, {"min_p": 0.2}, {"min_p": 0.0}][i % 3]


banning = crowd(lambda i: {"extra_args": {"ban": i % 4}})
for name in ("ByHand", "WithHelper", "Adapted", "Slotted"):
    assert run(banning, name) == run(banning, Native), name
through_built_ins = run(crowd(lambda i: {"extra_args": built_in_settings(i)}), "Bias", "MinTokens", "MinP")
assert through_built_ins == run(crowd(built_in_settings)) != run(crowd(lambda i: {}))
assert run(crowd(lambda i: {"presence_penalty": 2}), "Flattening") == run(crowd(lambda i: {}), "Flattening")
assert hasattr(sys.modules["vllm"], "__version__") == (kind == "real")
