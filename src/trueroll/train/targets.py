"""The tokens that a pass scores, and the distribution that each was drawn from."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from trueroll.core import RequestError, SamplingParams
from trueroll.core.params import refusal
from trueroll.core.request import check_vocabulary
from trueroll.train.batch import RolloutBatch
from trueroll.train.edits import EditIndex, PlacedTurn

# Ids as [rows, tokens, k], padded with -1; or CSR over the flattened tokens, as offsets and ids.
Masks: TypeAlias = Tensor | tuple[Tensor, Tensor]


class Targets(NamedTuple):
    """The fields are those of a `RolloutBatch`. Entry t describes token t."""

    input_ids: Tensor
    loss_mask: Tensor
    temperatures: Tensor
    mask_offsets: Tensor
    mask_ids: Tensor
    edits: EditIndex | None = None
    token_ids: Tensor | None = None  # [rows, tokens, k]: other ids whose logprobs are wanted.

    @classmethod
    def of_batch(cls, batch: RolloutBatch) -> Self:
        masks = batch.mask_offsets, batch.mask_ids
        return cls(batch.input_ids, batch.loss_mask, batch.temperatures, *masks, batch._edits)

    @property
    def positions(self) -> Tensor:
        """The flat positions of the tokens to score."""
        return self.loss_mask.flatten().nonzero()[:, 0]

    def copied(self) -> Self:
        """For the backward pass, since a trainer may edit its tensors before then. `mask_ids` is shared."""
        return self._replace(
            input_ids=self.input_ids.clone(),
            loss_mask=self.loss_mask.clone(),
            temperatures=self.temperatures.clone(),
            mask_offsets=self.mask_offsets.clone(),
            token_ids=None if self.token_ids is None else self.token_ids.clone(),
        )

    def unfiltered(self) -> Self:
        """The same tokens, under the whole vocabulary's distribution at their temperatures."""
        return self._replace(mask_offsets=torch.zeros_like(self.mask_offsets), edits=None, token_ids=None)

    def with_token_ids(self, token_ids: Tensor | None, vocab_size: int) -> Self:
        if token_ids is None:
            return self
        token_ids = _ids_per_token("token_ids", token_ids, self.input_ids)
        _check_ids("token_ids", token_ids[self.loss_mask], vocab_size)
        return self._replace(token_ids=token_ids)


def read_tensors(
    input_ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    loss_mask: Tensor | None,
    temperature: float | Tensor,
    masks: Masks | None,
    vocab_size: int,
) -> tuple[Targets, Tensor, list[int]]:
    """From a trainer's tensors: the targets, which tokens are not padding, and each sequence's length."""
    if not holds_integers(input_ids) or input_ids.ndim != 2:
        raise RequestError(
            f"input_ids is {_describe(input_ids)}. Give integers of shape [rows, tokens].", "input_ids"
        )
    input_ids = input_ids.long()
    real = torch.ones_like(input_ids, dtype=torch.bool)
    if attention_mask is not None:
        real = _flags("attention_mask", attention_mask, input_ids)
    if not real.any():
        raise RequestError("There is no token but padding. Give at least one.", "input_ids")
    _check_ids("input_ids", input_ids[real], vocab_size)
    starts = _sequence_starts(real, position_ids)
    scored = real & ~starts
    if loss_mask is not None:
        asked = _flags("loss_mask", loss_mask, input_ids)
        if len(wrong := (asked & ~scored).nonzero()):
            raise RequestError(
                f"loss_mask{wrong[0].tolist()} is set, but that is padding or a sequence's first token, "
                "which nothing predicts. Entry t describes token t: do not shift the mask.",
                "loss_mask",
            )
        scored = asked
    temperatures = _temperatures(temperature, scored)
    targets = Targets(input_ids, scored, temperatures, *_csr(masks, input_ids, scored, vocab_size))
    firsts = starts[real].nonzero()[:, 0]
    return targets, real, firsts.diff(append=real.sum()[None]).tolist()


def ban_placeholders(
    targets: Targets,
    real: Tensor,
    lengths: list[int],
    has_images: Sequence[bool],
    placeholder_ids: Sequence[int],
    *,
    has_loss_mask: bool,
) -> Targets:
    """The sampler bans the placeholders in a sequence with images, so none of them is scored there either."""
    ids, firsts = targets.input_ids, list(accumulate(lengths[:-1], initial=0))
    beside_images = torch.zeros_like(real)
    beside_images[real] = torch.tensor(has_images).repeat_interleave(torch.tensor(lengths)).to(real.device)
    is_banned = beside_images & torch.isin(ids, ids.new_tensor(placeholder_ids))
    if has_loss_mask and len(wrong := (targets.loss_mask & is_banned).nonzero()):
        raise RequestError(
            f"loss_mask{wrong[0].tolist()} is set, but that is an image's placeholder, which is never "
            "sampled. Entry t describes token t: do not shift the mask.",
            "loss_mask",
        )
    starts = real.flatten().nonzero()[firsts, 0].tolist()
    plain, banning = SamplingParams(), SamplingParams().banning(placeholder_ids)
    turns = [
        PlacedTurn(banning if has else plain, start, start, start, masked=False)
        for start, has in zip(starts, has_images, strict=True)
    ]
    edits = EditIndex.of(ids.masked_fill(~real, 0).flatten().cpu(), turns, ())
    return targets._replace(loss_mask=targets.loss_mask & ~is_banned, edits=edits and edits.to(ids.device))


def _sequence_starts(real: Tensor, position_ids: Tensor | None) -> Tensor:
    """A sequence starts at each row's first token, and wherever the positions start again."""
    row_starts = real & (real.cumsum(1) == 1)
    if position_ids is None:
        return row_starts
    if not holds_integers(position_ids) or position_ids.shape not in (real.shape, (1, real.shape[1])):
        raise misshapen("position_ids", position_ids, f"integers of shape {list(real.shape)}")
    positions = position_ids.to(real.device).expand_as(real)
    starts = row_starts | (real & (positions == 0))
    expected = torch.where(starts[real], 0, positions[real].roll(1) + 1)
    if len(wrong := real.nonzero()[positions[real] != expected]):
        raise RequestError(
            f"position_ids{wrong[0].tolist()} is {int(positions[tuple(wrong[0])])}. Positions must count "
            "from 0 in each sequence, as the sampler's did. Give whole sequences, and mark padding in "
            "attention_mask.",
            "position_ids",
        )
    return starts


def _temperatures(temperature: float | Tensor, scored: Tensor) -> Tensor:
    if not isinstance(temperature, Tensor | int | float):
        raise refusal("temperature", temperature, "a number, or a tensor with one for each token")
    values = torch.as_tensor(temperature, device=scored.device, dtype=torch.float32).detach()
    if values.ndim not in (0, 2) or any(
        n not in (1, m) for n, m in zip(values.shape, scored.shape, strict=False)
    ):
        raise misshapen(
            "temperature", values, f"a number, or shape {list(scored.shape)} or [{len(scored)}, 1]"
        )
    values = torch.where(scored, values, 1)
    if len(wrong := values[~(values.isfinite() & (values > 0))]):
        raise refusal("temperature", float(wrong[0]), "above 0. For greedy tokens, give 1")
    return values


def _csr(masks: Masks | None, input_ids: Tensor, scored: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    count = input_ids.numel()
    if masks is None:
        return input_ids.new_zeros(count + 1), input_ids.new_zeros(0)
    if isinstance(masks, tuple | list) and len(masks) == 2 and all(map(holds_integers, masks)):
        offsets, ids = (part.to(input_ids.device).flatten().long() for part in masks)
        if (
            len(offsets) != count + 1
            or offsets[0] != 0
            or offsets[-1] != len(ids)
            or (offsets.diff() < 0).any()
        ):
            raise RequestError(
                f"The offsets of masks must be {count + 1} numbers that rise from 0 to {len(ids)}, one more "
                "than there are entries in input_ids.",
                "masks",
            )
    else:
        padded = _ids_per_token("masks", masks, input_ids)
        named = (padded != -1) & scored[..., None]
        offsets, ids = torch.cat([input_ids.new_zeros(1), named.sum(2).flatten().cumsum(0)]), padded[named]
    _check_ids("masks", ids, vocab_size)
    owners = torch.repeat_interleave(offsets.diff())  # For each id, the flat position of its token.
    if len((owners << 32 | ids).unique()) < len(ids):
        raise RequestError("A token's mask names an id twice. Pad masks with -1.", "masks")
    lacks_its_token = scored.flatten() & (offsets.diff() > 0)
    lacks_its_token[owners[ids == input_ids.flatten()[owners]]] = False
    if len(wrong := lacks_its_token.view_as(scored).nonzero()):
        raise RequestError(
            f"The mask of input_ids{wrong[0].tolist()} does not name that token, so it was not drawn from "
            "it. Entry t describes token t: do not shift the masks.",
            "masks",
        )
    return offsets, ids


def _flags(name: str, mask: Tensor, input_ids: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        raise misshapen(name, mask, f"shape {list(input_ids.shape)}, as input_ids has")
    if len(wrong := mask[(mask != 0) & (mask != 1)]):
        raise refusal(name, wrong[0].item(), "0 or 1 in each entry")
    return mask.to(input_ids.device, torch.bool)


def _ids_per_token(name: str, ids: object, input_ids: Tensor) -> Tensor:
    if not (isinstance(ids, Tensor) and holds_integers(ids) and ids.shape[:-1] == input_ids.shape):
        raise misshapen(name, ids, f"integers of shape [{len(input_ids)}, {input_ids.shape[1]}, k]")
    return ids.to(input_ids.device, torch.long)


def _check_ids(name: str, ids: Tensor, vocab_size: int) -> None:
    if ids.numel():
        if (least := int(ids.min())) < 0:
            raise refusal(name, least, "token ids")
        check_vocabulary(name, int(ids.max()), vocab_size)


def holds_integers(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32, torch.int16)


def misshapen(name: str, value: object, wanted: str) -> RequestError:
    return RequestError(f"{name} is {_describe(value)}. Give {wanted}.", name)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype} with shape {list(value.shape)}"
    return f"a {type(value).__name__}"
