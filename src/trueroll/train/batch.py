"""Rollouts as padded or packed tensors."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from trueroll.core import DataError, ImageSpan, Prompt, RequestError, Sample, SamplingParams
from trueroll.core.params import is_integer, refusal, token_id_tuple
from trueroll.core.request import check_vocabulary
from trueroll.core.routing import UNROUTED
from trueroll.rollouts import FlatRow, Rollout, flatten, read_exported
from trueroll.rollouts.exported import from_exported
from trueroll.rollouts.groups import EpisodeNumbers
from trueroll.rollouts.locating import image_fault, located
from trueroll.rollouts.records import Paths
from trueroll.train.advantages import group_advantages
from trueroll.train.edits import EditIndex, PlacedTurn
from trueroll.train.image_inputs import ProcessorSource, found_processor, given_processor, image_inputs
from trueroll.train.turns import check_mask_recorded, replayable, turn_of, version_number
from trueroll.vision import ImageProcessor

_log = logging.getLogger("trueroll")
_IMAGE_REMEDIES = {
    "pixels": "Make the batch with the sampler's model as image_processor, and use its release of Pillow. "
    "Where the ids agree, strict=False accepts other pixels",
    "image": "Leave that rollout out",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class RolloutBatch:
    """Padded, the per-token tensors are [sequences, longest]; packed, they are [1, tokens].

    Entry t describes token t itself, so nothing needs shifting.
    """

    input_ids: Tensor
    attention_mask: Tensor  # False for padding.
    position_ids: Tensor  # From 0 in each sequence.
    sequence_ids: Tensor  # `values[batch.sequence_ids]` gives each token its sequence's value.
    loss_mask: Tensor  # True for sampled tokens.
    logprobs: Tensor  # The sampler's; 0 for context.
    temperatures: Tensor  # 1 for context and for greedy tokens.
    stale_kv: Tensor  # True for tokens sampled over KV of other weights. No checkpoint gives their logprobs.
    lora_ids: Tensor  # For sampled tokens, their adapter's place in `lora_names`; -1 for context.
    # For sampled tokens, the number that their weights were sent under, so `step - weight_versions` is their
    # staleness. It is NaN for context, where no version is recorded, and for a label such as "default".
    weight_versions: Tensor
    weight_label_ids: Tensor  # For sampled tokens, their label's place in `weight_labels`; -1 if none.
    turn_rewards: Tensor  # For sampled tokens, their turn's own reward; NaN where there is none.
    # With two more axes, [layers, k]: the experts that the token went through; -1 where none are recorded.
    routed_experts: Tensor | None
    # CSR over the flattened tokens. An empty row means the whole vocabulary.
    mask_offsets: Tensor
    mask_ids: Tensor

    # Per sequence.
    lengths: Tensor
    rewards: Tensor  # NaN where there is none.
    origins: Tensor  # Its place in the input. A rollout gives one sequence per run of contiguous turns.
    episode_ids: Tensor  # Equal for an episode's branches; -1 if unused.
    group_ids: Tensor  # Its group's place in `groups`; -1 if it has none.
    # Their positions count from the sequence's start.
    images: tuple[tuple[ImageSpan, ...], ...] = field(repr=False)

    lora_names: tuple[str | None, ...]  # The adapters that sampled the batch. None is the base model.
    weight_labels: tuple[str, ...]  # The weights that sampled the batch, by their whole labels, as "7+1".
    groups: tuple[str, ...]
    packed: bool
    _turns: Sequence[PlacedTurn] = field(repr=False)
    _edits: EditIndex | None = field(repr=False)
    _dtypes: frozenset[str]  # The dtypes that the turns were sampled in. It is empty without `strict`.
    _strict: bool
    _starts: tuple[int, ...]  # Of each sequence, in the flattened batch.
    _image_processor: ProcessorSource | None = field(repr=False)
    _sampler_name: str | None  # The model that the first sequence with images names.

    @classmethod
    def from_rollouts(
        cls,
        rollouts: Iterable[Rollout | Mapping[str, Any]],
        *,
        packed: bool = False,
        padding_side: Literal["left", "right"] = "right",
        pad_token_id: int = 0,
        params: SamplingParams | None = None,
        eos_token_ids: Collection[int] | None = None,
        strict: bool = True,
        skip_without_ids: bool = False,
        image_processor: ProcessorSource | None = None,
    ) -> Self:
        """From `read_rollouts`, or from rows as they are stored or exported.

        `params` are the settings of turns that record none. `eos_token_ids` are needed to replay min_tokens
        where there is no mask. Without `strict`, logits processors and unrecorded masks are left out of the
        replay instead of being refused, and so are routing and weight versions that cannot be read. Turns
        of different adapters may then share the batch, and an ExactPolicy of any dtype may score it.

        A rollout whose replies have no token ids is refused, unless `skip_without_ids`. One in which the
        model never replied is left out. A warning counts both.

        `image_processor` is the model whose settings resize the images, by its name or folder. It also
        locates the images in rows of other servers.
        """
        if padding_side not in ("left", "right"):
            raise refusal("padding_side", padding_side, "left or right")
        if not is_integer(pad_token_id) or pad_token_id < 0:
            raise refusal("pad_token_id", pad_token_id, "a token id")
        if isinstance(rollouts, str | Mapping) or not isinstance(rollouts, Iterable):
            raise refusal("rollouts", rollouts, "a list of rollouts or rows, or read_rollouts(path)")
        processor = given_processor(image_processor)
        rows: list[FlatRow] = []
        origins: list[int] = []
        episodes, groups = EpisodeNumbers(), dict[str, int]()
        episode_ids: list[int] = []
        group_ids: list[int] = []
        left_out: list[int] = []
        for place, given in enumerate(rollouts):
            try:
                rollout = _as_rollout(given)
            except DataError as error:
                raise DataError(f"Rollout {place} cannot be read: {error}. Leave it out.") from None
            rollout = located(rollout, processor)
            line = f" (line {rollout.line})" if rollout.line else ""
            if not rollout.turns:
                if rollout.has_reply and not skip_without_ids:
                    raise DataError(
                        f"The replies of rollout {place}{line} have no token ids. NeMo Gym records them with "
                        "return_token_id_information: true. Pass skip_without_ids=True to leave it out."
                    )
                left_out.append(place)
            try:
                turns = [replayable(t, params, eos_token_ids is not None, strict) for t in rollout.turns]
            except DataError as error:
                raise DataError(f"A turn of rollout {place}{line} {error}.") from None
            flats = flatten(replace(rollout, turns=turns))
            group = -1 if rollout.group is None else groups.setdefault(rollout.group, len(groups))
            rows += flats
            origins += [place] * len(flats)
            episode_ids += [-1 if rollout.unused else episodes.of(rollout)] * len(flats)
            group_ids += [group] * len(flats)
        if not rows:
            raise DataError("No rollout has token ids, so there is nothing to train on. Give at least one.")
        if left_out:
            _log.warning(
                "The batch leaves out %d rollouts that have no token ids, first rollout %d. Their rewards "
                "do not count in advantages().",
                len(left_out),
                left_out[0],
            )
        lora_names = tuple(dict.fromkeys(turn.lora_name for row in rows for turn in row.turns))
        if strict and len(lora_names) > 1:
            first, second = ("the base model" if name is None else repr(name) for name in lora_names[:2])
            raise DataError(
                f"These turns come from different policies, {first} and {second}. Make a batch per "
                "`turn.lora_name`, or pass strict=False and tell the tokens apart by `batch.lora_ids`."
            )
        lengths = [len(row.token_ids) for row in rows]
        width = sum(lengths) if packed else max(lengths)
        starts = list(accumulate(lengths[:-1], initial=0))
        if not packed:
            starts = [i * width + (width - n) * (padding_side == "left") for i, n in enumerate(lengths)]
        size = width if packed else width * len(rows)
        columns, placed = _lay_out(rows, starts, size, pad_token_id, lora_names)
        version_columns, weight_labels = _lay_out_versions(rows, starts, size)
        columns |= version_columns
        experts = _lay_out_experts(rows, starts, size, strict)
        dtypes = frozenset(turn.dtype for row in rows for turn in row.turns if turn.dtype and strict)
        return cls(
            **{name: column.view(-1, width) for name, column in columns.items()},
            mask_offsets=_mask_offsets(rows, starts, size),
            mask_ids=torch.from_numpy(np.concatenate([row.mask.ids for row in rows])),
            lengths=torch.tensor(lengths),
            routed_experts=None if experts is None else experts.unflatten(0, (-1, width)),
            rewards=_rewards(rows),
            lora_names=lora_names,
            weight_labels=weight_labels,
            origins=torch.tensor(origins),
            episode_ids=torch.tensor(episode_ids),
            group_ids=torch.tensor(group_ids),
            groups=tuple(groups),
            packed=packed,
            images=tuple(row.images for row in rows),
            _dtypes=dtypes,
            _strict=strict,
            _starts=tuple(starts),
            _image_processor=image_processor,
            _sampler_name=next((row.turns[-1].model for row in rows if row.images), None),
            _turns=placed,
            _edits=EditIndex.of(
                columns["input_ids"], placed, token_id_tuple("eos_token_ids", eos_token_ids or ())
            ),
        )

    @classmethod
    def from_parquet(cls, path: Paths, **options: Any) -> Self:
        """All the rows of one export or of several. `options` are those of `from_rollouts`."""
        return cls.from_rollouts(read_exported(path, arrays=True), **options)

    @classmethod
    def from_samples(
        cls,
        samples: Iterable[Sample | Sequence[Sample]],
        params: SamplingParams | Sequence[SamplingParams],
        rewards: Iterable[float] | None = None,
        **options: Any,
    ) -> Self:
        """From `Engine.generate`. A list of Samples is one conversation's turns.

        `params` are those that were sampled with: one for all, or one per entry. `options` are those of
        `from_rollouts`. The parts of a resumed sample are one turn: give their `Sample.join`. Entries that
        begin with the same prompt and the same images are a group.
        """
        entries: list[Any] = [entry if isinstance(entry, list | tuple) else [entry] for entry in samples]
        each = [params] * len(entries) if isinstance(params, SamplingParams) else params
        scores = [math.nan] * len(entries) if rewards is None else [float(reward) for reward in rewards]
        if not isinstance(each, Sequence) or not all(isinstance(own, SamplingParams) for own in each):
            raise refusal("params", params, "the SamplingParams that were sampled with")
        for name, values in (("params", each), ("rewards", scores)):
            if len(values) != len(entries):
                raise RequestError(
                    f"There are {len(entries)} samples and {len(values)} {name}; give one each."
                )
        rollouts = []
        groups: dict[tuple[object, ...], str] = {}
        for entry, own, score in zip(entries, each, scores, strict=True):
            turns = [turn_of(sample, own) for sample in entry]
            prompt = (*turns[0].prompt_token_ids, *(s.image.digest for s in turns[0].images)) if turns else ()
            group = groups.setdefault(prompt, str(len(groups)))
            rollouts.append(Rollout(row={}, turns=turns, input=[], output=[], reward=score, group=group))
        return cls.from_rollouts(rollouts, **options)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def cu_seqlens(self) -> Tensor:
        """Where each sequence starts, without padding, and the total: what varlen attention takes."""
        return torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)]).int()

    def advantages(self, *, normalize: bool = False) -> Tensor:
        """Per sequence: its episode's reward less the mean over its group's episodes in this batch.

        `normalize` divides by their standard deviation. An episode counts once, however many branches it
        has. Unscored and unused sequences get 0. `turn_rewards` play no part.
        """
        return group_advantages(self.rewards, self.episode_ids, self.group_ids, normalize)

    def model_inputs(self, model: Any = None) -> dict[str, Any]:
        """Arguments for a transformers model. A packed batch needs the `model`, to check that it fits."""
        self._check_packing(model)
        inputs = {"input_ids": self.input_ids, "position_ids": self.position_ids, "use_cache": False}
        if any(self.images):
            processor = self.image_processor(model)
            # Text may hold a placeholder, which a stock model would take for part of another's image.
            self._check_images(processor, [place for place, spans in enumerate(self.images) if not spans])
            inputs |= image_inputs(processor, self.images, self.input_ids, self.position_ids, self._starts)
        return inputs if self.packed else inputs | {"attention_mask": self.attention_mask.long()}

    def image_processor(self, model: Any = None) -> ImageProcessor:
        """The one that gives each image the ids that it has, and the pixels that the sampler saw."""
        processor = given_processor(self._image_processor) or found_processor(model, self._sampler_name)
        self._check_images(processor, [place for place, spans in enumerate(self.images) if spans])
        return processor

    def to(self, device: torch.device | str) -> Self:
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        moved: dict[str, Any] = {
            k: v.to(device) for k, v in values.items() if isinstance(v, Tensor | EditIndex)
        }
        return replace(self, **moved)

    def _check_images(self, processor: ImageProcessor, sequences: Iterable[int]) -> None:
        ids, lengths = self.input_ids.flatten().cpu(), self.lengths.tolist()
        for place in sequences:
            start = self._starts[place]
            prompt = Prompt(ids[start : start + lengths[place]].tolist(), self.images[place])
            if fault := image_fault(prompt, processor, pixels=self._strict):
                origin = int(self.origins[place])
                raise DataError(f"In rollout {origin}, {fault.detail}. {_IMAGE_REMEDIES[fault.kind]}.")

    def _check_packing(self, model: Any) -> None:
        """In transformers, attention tells packed sequences apart, but linear attention does not."""
        if not self.packed or len(self) == 1:
            return
        if model is None:
            raise RequestError(
                "Not every model keeps packed sequences apart. Call batch.model_inputs(model), which checks."
            )
        config = getattr(model, "module", model).config.get_text_config()  # DDP's wrapper has no config.
        if "linear_attention" in (getattr(config, "layer_types", None) or ()):
            raise RequestError(
                "transformers carries linear attention's state from one packed sequence into the next. "
                "Make the batch with packed=False."
            )

    def _check_dtype(self, dtype: str) -> None:
        if others := sorted(self._dtypes - {dtype}):
            raise DataError(
                f"The batch was sampled in {others[0]} and the policy computes in {dtype}, so their logprobs "
                "would differ. Give both the same dtype, or make the batch with strict=False and correct the "
                "gap with importance_weights."
            )

    def _check(self, vocab_size: int) -> None:
        check_vocabulary("input_ids", int(self.input_ids[self.attention_mask].max()), vocab_size)
        if len(self.mask_ids):
            check_vocabulary("sampling_mask", int(self.mask_ids.max()), vocab_size)
        for turn in self._turns:
            if not turn.masked:
                check_mask_recorded(turn.params, vocab_size)


def _as_rollout(given: Rollout | Mapping[str, Any]) -> Rollout:
    if isinstance(given, Rollout):
        return given
    exported = isinstance(given, Mapping) and "input_ids" in given and "response" not in given
    return from_exported(given) if exported else Rollout.from_row(given)


def _rewards(rows: Sequence[FlatRow]) -> Tensor:
    """In float32, unless that would turn a finite reward into an infinite one."""
    rewards = torch.tensor(
        [math.nan if row.reward is None else row.reward for row in rows], dtype=torch.float64
    )
    overflows = rewards.float().isinf() & rewards.isfinite()
    return rewards if overflows.any() else rewards.float()


def _mask_offsets(rows: Sequence[FlatRow], starts: Sequence[int], size: int) -> Tensor:
    offsets = np.zeros(size + 1, np.int64)
    ids_before = 0
    for row, start, next_start in zip(rows, starts, [*starts[1:], size], strict=True):
        end = start + len(row.token_ids)
        if ids_before or row.mask.id_count:
            offsets[start : end + 1] = ids_before + row.mask.offsets
            ids_before = int(offsets[end])
            offsets[end : next_start + 1] = ids_before  # Padding has no masks.
    return torch.from_numpy(offsets)


def _lay_out_experts(
    rows: Sequence[FlatRow], starts: Sequence[int], size: int, strict: bool
) -> Tensor | None:
    shapes = {row.routed_experts.shape[1:] for row in rows if row.routed_experts is not None}
    if len(shapes) > 1 or any(row.lost_routing for row in rows):
        if strict:
            raise DataError(
                "Some rollouts' routed experts cannot be decoded, do not fit their tokens, or have another "
                "shape; `trueroll verify` names the first two kinds. Leave those rollouts out, or pass "
                "strict=False for a batch without routed experts."
            )
        return None
    if not shapes:
        return None
    experts = np.full((size, *shapes.pop()), UNROUTED, np.int16)
    for row, start in zip(rows, starts, strict=True):
        if row.routed_experts is not None:
            experts[start : start + len(row.token_ids)] = row.routed_experts
    return torch.from_numpy(experts)


def _lay_out_versions(
    rows: Sequence[FlatRow], starts: Sequence[int], size: int
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """The columns that say which weights sampled each token, flat, and the labels that they refer to."""
    labels: dict[str, int] = {}
    label_ids, versions = np.full(size, -1, np.int64), np.full(size, np.nan, np.float64)
    for row, start in zip(rows, starts, strict=True):
        for span in row.weight_versions:
            if span.start < span.end:
                tokens = slice(start + span.start, start + span.end)
                label_ids[tokens] = labels.setdefault(span.version, len(labels))
                versions[tokens] = version_number(span.version)
    columns = {"weight_versions": torch.from_numpy(versions), "weight_label_ids": torch.from_numpy(label_ids)}
    return columns, tuple(labels)


def _lay_out(
    rows: Sequence[FlatRow],
    starts: Sequence[int],
    size: int,
    pad_token_id: int,
    lora_names: Sequence[str | None],
) -> tuple[dict[str, Tensor], list[PlacedTurn]]:
    """The per-token columns, flat, and where each turn lies in them."""
    columns: dict[str, Any] = {
        "input_ids": np.full(size, pad_token_id, np.int64),
        "attention_mask": np.zeros(size, np.bool_),
        "position_ids": np.zeros(size, np.int64),
        # Padding belongs to its row. In a packed batch, the loop below sets every entry.
        "sequence_ids": np.arange(len(rows)).repeat(math.ceil(size / len(rows)))[:size],
        "loss_mask": np.zeros(size, np.bool_),
        "logprobs": np.zeros(size, np.float32),
        "temperatures": np.ones(size, np.float32),
        "stale_kv": np.zeros(size, np.bool_),
        "lora_ids": np.full(size, -1, np.int64),
        "turn_rewards": np.full(size, np.nan, np.float64),
    }
    placed = []
    for number, (row, start) in enumerate(zip(rows, starts, strict=True)):
        values = {
            "input_ids": row.token_ids,
            "attention_mask": True,
            "position_ids": np.arange(len(row.token_ids)),
            "sequence_ids": number,
            "loss_mask": row.loss_mask,
            "logprobs": row.logprobs,
        }
        for name, value in values.items():
            columns[name][start : start + len(row.token_ids)] = value
        for turn in row.turns:
            assert turn.params is not None
            first = start + len(turn.prompt_token_ids)
            end = first + len(turn.token_ids)
            columns["temperatures"][first:end] = turn.params.temperature or 1
            columns["lora_ids"][first:end] = lora_names.index(turn.lora_name)
            if turn.reward is not None:
                columns["turn_rewards"][first:end] = turn.reward
            if turn.stale_kv_start is not None:
                columns["stale_kv"][first + turn.stale_kv_start : end] = True
            output_start = first if turn.output_start is None else start + turn.output_start
            if turn.token_ids:
                placed.append(PlacedTurn(turn.params, start, output_start, first, turn.mask is not None))
    return {name: torch.from_numpy(column) for name, column in columns.items()}, placed
