"""How the rows of TRL's batches find the Samples that they came from.

TRL shuffles, splits and trims each token's `sampling_mask` along with its batch, padded to the widest mask.
In its place each sampled token carries one number, a ticket for the Sample that it belongs to: masks stay
CSR, and each turn's penalties can be replayed. Tickets are below -1, as TRL pads with -1 and gives a tool's
tokens their own ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import Self

from torch import Tensor

from trueroll.core import DataError, Sample

NO_TICKET = -1


@dataclass(frozen=True)
class Rows:
    """Rows of one of TRL's batches, as the policy reads them."""

    turns: list[list[Sample]]
    scored: Tensor  # [rows, completion columns]: where the turns' tokens lie in TRL's tensors.
    is_masked: Tensor  # [rows]: whether TRL has masked the whole completion.

    def __len__(self) -> int:
        return len(self.turns)

    def take(self, indices: Sequence[int]) -> Self:
        chosen = list(indices)
        return type(self)(
            [self.turns[index] for index in chosen], self.scored[chosen], self.is_masked[chosen]
        )

    def token_ids(self) -> list[list[int]]:
        return [[*turns[-1].prompt_token_ids, *turns[-1].token_ids] for turns in self.turns]

    def sharing_keys(self) -> list[list[int]]:
        """The ids, but each image begins with a hash of its own. Rows share no more than these do."""
        rows = self.token_ids()
        for row, turns in zip(rows, self.turns, strict=True):
            for span in turns[-1].prompt_images:
                row[span.start] = -1 - int(span.image.digest[:7], 16)
        return rows

    def spread(self, values: Tensor) -> Tensor:
        """From one value for each scored token, in order, to TRL's shape. The other entries are 0."""
        return values.new_zeros(self.scored.shape).masked_scatter(self.scored, values)


class Tickets:
    """Holds the latest generation's Samples for training, and those for evaluation.

    The two are kept apart, since an evaluation may come between two steps on one generation.
    """

    def __init__(self) -> None:
        self._next_ticket = count(NO_TICKET - 1, -1)
        self._samples: dict[bool, dict[int, Sample]] = {True: {}, False: {}}

    def clear(self, training: bool) -> None:
        self._samples[training].clear()

    def issue(self, sample: Sample, training: bool) -> list[list[int]]:
        """What TRL takes for the sample's masks."""
        ticket = next(self._next_ticket)
        self._samples[training][ticket] = sample
        return [[ticket] for _ in sample.token_ids]

    def latest(self, training: bool) -> list[Sample]:
        return list(self._samples[training].values())

    def rows(self, input_ids: Tensor, completion_mask: Tensor, sampling_mask: Tensor) -> Rows:
        """A row that TRL has masked whole, as it was truncated, is cut to its first token.

        Neither the loss nor a metric reads its completion. One token stays, so that no pass is empty.
        """
        tickets = sampling_mask[:, : completion_mask.shape[1], 0]
        sampled = tickets < NO_TICKET
        is_masked, is_first = ~completion_mask.bool().any(1), sampled.cumsum(1) == 1
        scored = sampled & (is_first | ~is_masked[:, None])
        known = self._samples[True] | self._samples[False]
        turns = [
            [known[ticket].head(len(list(run))) for ticket, run in groupby(row) if ticket != NO_TICKET]
            for row in tickets.masked_fill(~scored, NO_TICKET).tolist()
        ]
        rows = Rows(turns, scored, is_masked)
        _check_unedited(input_ids, rows)
        return rows


def _check_unedited(input_ids: Tensor, rows: Rows) -> None:
    """The policy reads the Samples, so TRL's rows must say the same."""
    for ids, scored, expected in zip(input_ids, rows.scored, rows.token_ids(), strict=True):
        end = len(ids) - len(scored) + int(scored.nonzero()[-1]) + 1
        if ids[:end][-len(expected) :].tolist() != expected:
            raise DataError(
                "A row's ids differ from those that were sampled. Return what rollout_output gives, "
                "unchanged; to shorten a sample, pass it sample.head(count)."
            )
