"""The sampler's `LogitEdits` for all the tokens of a batch at once: found by search, not token by token."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trueroll.core import SamplingParams
from trueroll.devices.edits import NO_BIAS, LogitEdits


class PlacedTurn(NamedTuple):
    """Positions count along the flattened batch."""

    params: SamplingParams
    sequence_start: int
    output_start: int  # Before `start` for a resumed sample.
    start: int
    masked: bool


class EditIndex(NamedTuple):
    """Pairs of numbers are held as sorted keys, `first << 32 | second`, so that a search looks them up."""

    occurrences: Tensor  # (token id, position)
    starts: Tensor  # Per turn, as are the next two.
    spans: Tensor  # Where the repetition penalty's text starts, where the output does, and min_tokens' end.
    settings: Tensor  # The repetition, frequency and presence penalties, and whether the order is SGLang's.
    biased: Tensor  # (turn, token id)
    biases: Tensor
    stops: Tensor  # (turn, token id)
    bans: Tensor  # (turn, token id)
    touched: Tensor  # Every id whose logit may change.

    @classmethod
    def of(cls, ids: Tensor, turns: Sequence[PlacedTurn], eos_token_ids: Collection[int]) -> Self | None:
        """None if no turn has penalties, bias, banned ids or a minimum length."""
        spans, settings, biases, stops, bans = [], [], {-1: 0.0}, {-1}, {-1}
        for number, turn in enumerate(turns):
            params, sglang = turn.params, turn.params.convention == "sglang"
            repeats_from = turn.output_start if sglang else turn.sequence_start
            spans.append([repeats_from, turn.output_start, turn.output_start + params.min_tokens])
            settings.append(
                [params.repetition_penalty, params.frequency_penalty, params.presence_penalty, sglang]
            )
            biases |= {
                number << 32 | token: bias for token, bias in params.logit_bias.items() if token < 2**31
            }
            if params.min_tokens and not turn.masked:
                stops |= {number << 32 | t for t in (*eos_token_ids, *params.stop_token_ids) if t < 2**31}
            if not turn.masked:  # A mask leaves the banned ids out already.
                bans |= {number << 32 | token for token in params.banned_token_ids if token < 2**31}
        if len(biases) == len(stops) == len(bans) == 1 and all(row[:3] == [1, 0, 0] for row in settings):
            return None
        biased, stopped, banned = (torch.tensor(sorted(keys)) for keys in (biases, stops, bans))
        return cls(
            occurrences=(ids << 32 | torch.arange(len(ids))).sort().values,
            starts=torch.tensor([turn.start for turn in turns]),
            spans=torch.tensor(spans),
            settings=torch.tensor(settings, dtype=torch.float32),
            biased=biased,
            biases=torch.tensor([biases[key] for key in sorted(biases)], dtype=torch.float32),
            stops=stopped,
            bans=banned,
            touched=torch.cat([ids, *(keys[1:] % 2**32 for keys in (biased, stopped, banned))]).unique(),
        )

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(tensor.to(device) for tensor in self))

    def apply(self, logits: Tensor, ids: Tensor, positions: Tensor) -> Tensor:
        """`logits` [rows, width] are those of `ids`, for the tokens sampled at `positions` [rows]."""
        turn = torch.searchsorted(self.starts, positions, right=True) - 1
        repeats_from, output_start, stops_from = self.spans[turn].T[..., None]
        repetition, frequency, presence, sglang = self.settings[turn].T[..., None]
        until = torch.searchsorted(self.occurrences, ids << 32 | positions[:, None])
        keys = turn[:, None] << 32 | ids
        slots = torch.searchsorted(self.biased, keys, right=True) - 1
        is_early_stop = torch.isin(keys, self.stops) & (positions[:, None] < stops_from)
        edits = LogitEdits(
            banned=is_early_stop | torch.isin(keys, self.bans),
            bias=torch.where(self.biased[slots] == keys, self.biases[slots], NO_BIAS),
            repeated=until > torch.searchsorted(self.occurrences, ids << 32 | repeats_from),
            output_count=until - torch.searchsorted(self.occurrences, ids << 32 | output_start),
            repetition_penalty=repetition,
            frequency_penalty=frequency,
            presence_penalty=presence,
            sglang=sglang > 0,
        )
        return edits.after_processors(torch, edits.before_processors(torch, logits))  # type: ignore[no-any-return]
