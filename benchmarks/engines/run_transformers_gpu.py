"""Unlike run_transformers.py, it keeps one step's logits at a time: GPU-GROUP's would fill a GPU."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LogitsProcessor
from worker import TOP_K, TOP_P, Generate, Samples


class ChosenLogprobs(LogitsProcessor):
    """Each step tells which token the step before it chose."""

    def __init__(self) -> None:
        self.columns: list[torch.Tensor] = []
        self._last: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.read(input_ids)
        self._last = scores.log_softmax(-1)
        return scores

    def read(self, input_ids: torch.Tensor) -> None:
        if self._last is not None:
            self.columns.append(self._last.gather(1, input_ids[:, -1:]))


def start(options: dict[str, Any]) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(options["model"], dtype="bfloat16").to(options["device"])
    model.generation_config.eos_token_id = None

    @torch.no_grad()
    def generate(prompts: list[list[int]], n: int, new: int, greedy: bool = False, **_: bool) -> Samples:
        ids, chosen = torch.tensor(prompts, device=model.device), ChosenLogprobs()
        cache = model.model(ids[:, :-1], use_cache=True).past_key_values  # The samples share the prefill.
        cache.batch_repeat_interleave(n)
        ids = ids.repeat_interleave(n, 0)
        sequences = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,
            max_new_tokens=new,
            logits_processor=[chosen],
            do_sample=not greedy,
            **({} if greedy else {"temperature": 1.0, "top_k": TOP_K, "top_p": TOP_P}),
        )
        chosen.read(sequences)
        return list(zip(sequences[:, -new:].tolist(), torch.cat(chosen.columns, 1).tolist(), strict=True))

    return generate
