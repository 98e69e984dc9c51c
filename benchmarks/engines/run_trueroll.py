from typing import Any

from worker import TOP_K, TOP_P, Generate, Samples

from trueroll import Engine, SamplingParams


def start(options: dict[str, Any]) -> Generate:
    engine = Engine(
        options["model"],
        device=options.get("device", "cpu"),
        dtype=options["dtype"],
        threads=options["threads"],
        skip_tokenizer_init=options.get("skip_tokenizer_init", False),
    )

    def generate(prompts: list[list[int]], n: int, new: int, greedy: bool = False, **_: bool) -> Samples:
        settings: dict[str, Any] = {"top_k": TOP_K, "top_p": TOP_P, "return_sampling_mask": True}
        if greedy:
            settings = {"temperature": 0, "logprobs_mode": "raw_logprobs"}
        samples = engine.generate(prompts, SamplingParams(n=n, max_tokens=new, ignore_eos=True, **settings))
        assert all(sample.mask is not None for sample in samples)
        return [(sample.token_ids, sample.logprobs) for sample in samples]

    return generate
