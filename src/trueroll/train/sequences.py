"""Where a batch's sequences lie in its tensors, and the prefix tree of their ids and images.

Two images have the same ids, so the tree is given other ids for them. The features of the distinct views are
numbered row by row, and a placeholder counts as `_FIRST_FEATURE` plus the number of its row.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trueroll.devices.prefix_tree import PrefixTree, Rows
from trueroll.models import TowerSpec
from trueroll.models.views import token_positions
from trueroll.train.views import ShownView

_FIRST_FEATURE = 2**23  # No vocabulary is as large.


class TreeImages(NamedTuple):
    views: list[ShownView]  # The distinct ones. Their features lie end to end, in this order.
    rows: Rows  # The tree's rows that take a feature,
    features: Rows  # and the number of each one's feature.


class Sequences(NamedTuple):
    """Positions count along the flattened batch."""

    tree: PrefixTree
    images: TreeImages
    rows: Tensor  # For each position, its token's row in the tree; -1 if the pass leaves it out.
    previous_rows: Tensor  # The row of the token before it in its sequence, which predicts it.

    @classmethod
    def of(
        cls,
        input_ids: Tensor,
        real: Tensor,
        lengths: list[int],
        scored: Tensor | None,
        tower: TowerSpec | None,
        shown: Sequence[Sequence[ShownView]],
    ) -> Self:
        """The `real` tokens are sequences of these lengths, end to end. `shown` has their views, or is empty.

        Given `scored`, each sequence is cut before its last scored token, since no later state is read.
        Its first token always stays.
        """
        places = real.flatten().nonzero()[:, 0].cpu().numpy()
        ids = input_ids.flatten().cpu().numpy()
        sequences = np.split(places, np.cumsum(lengths[:-1]))
        if scored is not None:
            is_scored = scored.flatten().cpu().numpy()
            lengths = [int(np.flatnonzero(is_scored[own]).max(initial=1)) for own in sequences]
        kept = [ids[own[:length]] for own, length in zip(sequences, lengths, strict=True)]
        if tower and any(shown):
            tree, images = _tree_with_images(tower, kept, shown)
        else:
            tree, images = PrefixTree(kept), TreeImages([], np.zeros(0, np.int64), np.zeros(0, np.int64))
        rows, previous_rows = np.full((2, len(ids)), -1)
        for own, path in zip(sequences, tree.paths, strict=True):
            rows[own[: len(path)]] = path
            previous_rows[own[1 : len(path) + 1]] = path[: len(own) - 1]
        on_device = (torch.from_numpy(array).to(input_ids.device) for array in (rows, previous_rows))
        return cls(tree, images, *on_device)


def split_ids(input_ids: Tensor, real: Tensor, lengths: list[int]) -> list[Rows]:
    """Each sequence's, on the host."""
    return np.split(input_ids[real].cpu().numpy(), np.cumsum(lengths[:-1]))


def _tree_with_images(
    tower: TowerSpec, sequences: list[Rows], shown: Sequence[Sequence[ShownView]]
) -> tuple[PrefixTree, TreeImages]:
    """It overwrites the sequences' placeholders. A sequence may have been cut before or inside a view."""
    distinct: list[ShownView] = []
    first_features: dict[Hashable, int] = {}
    feature_count, positions = 0, []
    for ids, all_views in zip(sequences, shown, strict=True):
        views = [view for view in all_views if view.tokens[0] < len(ids)]
        for view in views:
            if view.key not in first_features:
                distinct.append(view)
                first_features[view.key] = feature_count
                feature_count += len(view.tokens)
            tokens = view.tokens[view.tokens < len(ids)]
            ids[tokens] = _FIRST_FEATURE + first_features[view.key] + np.arange(len(tokens))
        if tower.decoder_rope_axes:
            grids = [(int(view.tokens[0]), *view.grid) for view in views]
            positions.append(token_positions(tower, len(ids), grids))
    tree = PrefixTree(sequences, positions)
    rows = np.flatnonzero(tree.token_ids >= _FIRST_FEATURE)
    features = tree.token_ids[rows] - _FIRST_FEATURE
    tree.token_ids[rows] = tower.placeholder_id
    return tree, TreeImages(distinct, rows, features)
