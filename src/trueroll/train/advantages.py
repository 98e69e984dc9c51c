"""How much better an episode did than the others of its group."""

import torch
from torch import Tensor

from trueroll.core import DataError

_EPSILON = 1e-6


def group_advantages(rewards: Tensor, episode_ids: Tensor, group_ids: Tensor, normalize: bool) -> Tensor:
    """Each tensor has an entry per sequence. An unscored or unused sequence gets 0, and moves no mean."""
    scored = ~rewards.isnan() & (episode_ids >= 0)
    if not scored.any():
        raise DataError("No episode of the batch has a reward, so there is no advantage. Reward them first.")
    if (group_ids[scored] < 0).any():
        raise DataError(
            "An episode has no group, so there is nothing to compare its reward with. Send `group` to its "
            "/reward or /close, or set it with dataclasses.replace(rollout, group=...)."
        )
    advantages = torch.zeros_like(rewards)
    for group in group_ids[scored].unique():
        members = scored & (group_ids == group)
        by_episode = dict(zip(episode_ids[members].tolist(), rewards[members].tolist(), strict=True))
        attempts = torch.tensor(list(by_episode.values()), dtype=torch.float64)
        if attempts.min() == attempts.max():  # Their rounded mean may differ from them.
            continue
        spread = attempts.std().item() + _EPSILON if normalize else 1
        advantages[members] = ((rewards[members].double() - attempts.mean().item()) / spread).to(rewards)
    return advantages
