"""Where a batch's sequences lie in its tensors, and the prefix tree of their ids."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trueroll.devices.prefix_tree import PrefixTree


class Sequences(NamedTuple):
    """Positions count along the flattened batch."""

    tree: PrefixTree
    rows: Tensor  # For each position, its token's row in the tree; -1 if the pass leaves it out.
    previous_rows: Tensor  # The row of the token before it in its sequence, which predicts it.

    @classmethod
    def of(cls, input_ids: Tensor, real: Tensor, lengths: list[int], scored: Tensor | None) -> Self:
        """The `real` tokens are sequences of these lengths, end to end.

        Given `scored`, each sequence is cut before its last scored token, since no later state is read.
        Its first token always stays.
        """
        places = real.flatten().nonzero()[:, 0].cpu().numpy()
        ids = input_ids.flatten().cpu().numpy()
        sequences = np.split(places, np.cumsum(lengths[:-1]))
        if scored is not None:
            is_scored = scored.flatten().cpu().numpy()
            lengths = [int(np.flatnonzero(is_scored[own]).max(initial=1)) for own in sequences]
        tree = PrefixTree([ids[own[:length]] for own, length in zip(sequences, lengths, strict=True)])
        rows, previous_rows = np.full((2, len(ids)), -1)
        for own, path in zip(sequences, tree.paths, strict=True):
            rows[own[: len(path)]] = path
            previous_rows[own[1 : len(path) + 1]] = path[: len(own) - 1]
        return cls(tree, *(torch.from_numpy(array).to(input_ids.device) for array in (rows, previous_rows)))
