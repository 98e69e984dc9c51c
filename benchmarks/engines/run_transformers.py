from typing import Any

import torch
from transformers import AutoModelForCausalLM
from worker import TOP_K, TOP_P, Generate, Samples


def start(options: dict[str, Any]) -> Generate:
    torch.set_num_threads(options["threads"])
    model = AutoModelForCausalLM.from_pretrained(options["model"], dtype=options["dtype"])
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts: list[list[int]], n: int, new: int, greedy: bool = False, **_: bool) -> Samples:
        ids = torch.tensor(prompts)
        settings: dict[str, Any] = {} if greedy else {"do_sample": True, "top_k": TOP_K, "top_p": TOP_P}
        if n > 1:  # Share the prefill.
            settings["past_key_values"] = model.model(ids[:, :-1], use_cache=True).past_key_values
            settings["past_key_values"].batch_repeat_interleave(n)
            ids = ids.repeat_interleave(n, 0)
        result = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new,
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        tokens = result.sequences[:, -new:]
        steps = zip(result.logits, tokens.T, strict=True)
        logprobs = torch.cat([logits.log_softmax(-1).gather(1, token[:, None]) for logits, token in steps], 1)
        return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))

    return generate
