"""The limits on the size of one reply."""

from collections.abc import Sequence

from trueroll.core import Backend, BackendInfo, Mask, Request, RequestError, Sample
from trueroll.core.mask_budget import MaskAccount
from trueroll.core.result import ChosenOnly
from trueroll.server.settings import Limits

# What a mask takes while its reply is written: arrays and JSON text, and for logprobs Python floats too.
_SENT_ID_BYTES = 16
_SENT_LOGPROB_BYTES = 48


class ReplyBudget:
    """Counts a reply's mask ids and alternatives against their limits, and its masks' memory.

    Without `sends_masks`, masks are only kept for a record: they take memory, and no room in the reply.
    """

    def __init__(
        self, requests: Sequence[Request], backend: Backend, limits: Limits, *, sends_masks: bool
    ) -> None:
        info = backend.info
        self._limits, self._sends_masks = limits, sends_masks
        self._mask_account = MaskAccount(backend.mask_budget)
        self._mask_ids = self._alternatives = 0
        most_mask_ids = most_alternatives = fewest_alternatives = 0
        for request in requests:
            params = request.params
            tokens = params.n * request.output_limit(info.max_model_len)
            if sends_masks and params.return_sampling_mask and params.has_filter(info.vocab_size):
                most_mask_ids += tokens * (1 if params.greedy else params.top_k or info.vocab_size)
            named = len(params.logprob_token_ids)
            most_alternatives += tokens * _width(params.logprobs, named, info)
            fewest_alternatives += min(tokens, params.n) * _width(params.logprobs, named, info)
            if params.prompt_logprobs is not None:  # Most routes repeat these for each sample.
                scored = max(len(request.prompt_ids) - 1 - params.prompt_logprobs_start, 0)
                self._alternatives += params.n * scored * max(_width(params.prompt_logprobs, named, info), 1)
        self._check(fewest_alternatives)
        # If so, the reply must be watched as it grows.
        self.may_run_out = (
            most_mask_ids > limits.mask_ids or self._alternatives + most_alternatives > limits.alternatives
        )

    def count(self, piece: Sample) -> None:
        if piece.mask is not None:
            self._count_mask(piece.mask)
        if piece.alternatives and not isinstance(piece.alternatives, ChosenOnly):
            self._alternatives += sum(len(row.top) + len(row.named) for row in piece.alternatives)
        self._check()

    def close(self) -> None:
        self._mask_account.close()

    def _count_mask(self, mask: Mask) -> None:
        sent = mask.id_count if self._sends_masks else 0
        self._mask_ids += sent
        self._check()
        bytes_per_id = _SENT_ID_BYTES + (0 if mask.logprobs is None else _SENT_LOGPROB_BYTES)
        self._mask_account.take(mask.nbytes + sent * bytes_per_id)

    def _check(self, to_come: int = 0) -> None:
        if self._mask_ids > self._limits.mask_ids:
            raise RequestError(
                f"The sampling masks of this reply hold over {self._limits.mask_ids} ids, and a mask is "
                "never cut. Set top_k, or ask for fewer or shorter samples.",
                "top_k",
            )
        if self._alternatives + to_come > self._limits.alternatives:
            raise RequestError(
                f"The number of logprobs in this reply is greater than max allowed, "
                f"{self._limits.alternatives}. Ask for fewer alternatives, or fewer or shorter samples.",
                "logprobs",
            )


def _width(alternatives: int | None, named: int, info: BackendInfo) -> int:
    if alternatives is None:
        return 0
    return named + (info.vocab_size if alternatives < 0 else min(alternatives, info.vocab_size))
