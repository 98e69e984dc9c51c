"""Which names are those of the upstreams' LoRA adapters."""

import asyncio
import logging
import time
from collections.abc import Sequence

from trueroll.core import OverloadedError, RequestError, UpdateResult
from trueroll.upstream.connection import UnavailableError
from trueroll.upstream.dialects import model_cards, other_models
from trueroll.upstream.router import Member

log = logging.getLogger("trueroll.upstream")

_MOST_WARNINGS = 100


class PoolAdapters:
    def __init__(self, members: Sequence[Member]) -> None:
        self.loaded: dict[str, str] = {}  # Paths by name, of those that were loaded through us.
        self._members = members
        # Ever listed by an upstream, or named in a call to load or unload.
        self._known = {name for member in members for name in member.client.profile.adapters}
        self._uneven: dict[str, str] = {}  # Why the upstreams may hold different adapters under a name.
        self._warned: set[str] = set()
        self._lock = asyncio.Lock()
        self._looked = 0.0

    def expect(self, name: str) -> None:
        self._known.add(name)

    def record(self, name: str, path: str | None, results: Sequence[UpdateResult]) -> None:
        """`path` is None after a call to unload."""
        failed = [one.target for one in results if not one.success]
        if len(failed) == len(results):
            return
        self.loaded = {other: one for other, one in self.loaded.items() if other != name}
        self._uneven.pop(name, None)
        if failed:
            self._uneven[name] = f"The last change of the adapter {name!r} failed at {', '.join(failed)}."
        elif path is not None:
            self.loaded[name] = path

    def check(self, name: str | None) -> None:
        if name in self._uneven:
            raise RequestError(f"{self._uneven[name]} Load it again.", "lora_name")

    async def knows(self, name: str) -> bool:
        """An adapter may have been loaded without us just now, so a new name is looked up each time.

        Requests that wait here together share one look.
        """
        asked = time.monotonic()
        if name not in self._known:
            async with self._lock:
                if self._looked <= asked:
                    await self._look()
        if name not in self._known | self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            log.warning("No upstream serves the model %.200r. The base model answers for it.", name)
        return name in self._known

    async def _look(self) -> None:
        async def listed(member: Member) -> bool:
            try:
                cards = await model_cards(member.client.connection)
            except UnavailableError:
                return False
            self._known.update(other_models(cards, member.client.profile.model))
            return True

        started = time.monotonic()
        if not any(await asyncio.gather(*(listed(one) for one in self._members if not one.problem))):
            raise OverloadedError("No upstream says which models it serves. Send the request again later.")
        self._looked = started
