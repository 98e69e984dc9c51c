"""One limit on the memory that the sampling masks of all requests in flight take together.

Whoever holds a request's masks has an account: the engine until it hands a piece over, and then the server
until the reply is sent. Masks that a Python caller has been given are that caller's own.

A mask counts as its bitmap, or 4 bytes an id, and 4 more with logprobs; server/budget.py adds what writing
a reply takes. A finished chat turn's masks count towards --episode-memory-mb instead.
"""

import threading

from trueroll.core.errors import OverloadedError, RequestError


class MaskBudget:
    """Thread-safe. Its last eighth is kept for small accounts, so that a large one is the first to fail."""

    def __init__(self, limit: int = 2**30) -> None:
        self.limit = limit
        self.used = 0
        self._lock = threading.RLock()  # A finalizer may close an account while this thread holds it.


class MaskAccount:
    """One request's part of a budget."""

    def __init__(self, budget: MaskBudget) -> None:
        self._budget = budget
        self._nbytes = 0

    def take(self, nbytes: int) -> None:
        budget = self._budget
        with budget._lock:
            account_bytes = self._nbytes + nbytes
            is_small = account_bytes <= budget.limit // 256
            allowance = budget.limit if is_small else budget.limit - budget.limit // 8
            if budget.used + nbytes <= allowance:
                self._nbytes = account_bytes
                budget.used += nbytes
                return
        limit = f"{budget.limit / 2**20:.4g} MB"
        if account_bytes > allowance:
            raise RequestError(
                f"This request's sampling masks outgrow the {limit} kept for masks, and a mask is never cut. "
                "Set top_k, ask for fewer or shorter samples, or raise --mask-memory-mb.",
                "top_k",
            )
        raise OverloadedError(
            f"The sampling masks of the requests in flight fill the {limit} kept for masks. Send this "
            "request again later, set top_k, or raise --mask-memory-mb."
        )

    def give_back(self, nbytes: int) -> None:
        with self._budget._lock:
            nbytes = min(nbytes, self._nbytes)  # It may have been closed meanwhile.
            self._nbytes -= nbytes
            self._budget.used -= nbytes

    def close(self) -> None:
        self.give_back(self._nbytes)
