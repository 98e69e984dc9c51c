"""What `--resume` checks: that the same settings, weights and code would make the rows that are missing."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from trueroll.collect.output import Output
from trueroll.core import DataError
from trueroll.core.canary import Canary, canaries_agree
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps, loads

_log = logging.getLogger("trueroll")


class RunRecord:
    """The `run` that every row of a file holds. A new run writes it, and a resumed run must agree with it."""

    def __init__(self, output: Output) -> None:
        self._path = output.path
        self._is_new = output.earlier_run is None
        self.entries: Json = output.earlier_run or {}

    def require(self, settings: Json) -> None:
        for key, value in loads(dumps(settings)).items():
            if self._is_new:
                self.entries[key] = value
            elif (earlier := self.entries.get(key)) != value:
                if key == "tasks":
                    raise self._refusal("the tasks (or --limit) have changed")
                raise self._refusal(f"{key} was {earlier} and is now {value}")

    def require_tower(self, image_fingerprint: str | None) -> None:
        """A run from before a model's vision tower was read has only text, so any tower may finish it."""
        if image_fingerprint and (self._is_new or "image_weights" in self.entries):
            self.require({"image_weights": image_fingerprint})

    def require_code(self, files: dict[str, Path], allow_change: bool) -> None:
        """`files` are those that --reward and --env name."""
        for flag, path in files.items():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
            if self._is_new:
                self.entries.setdefault("code", {})[flag] = digest
            elif self._earlier("code").get(flag) != digest and not allow_change:
                raise self._refusal(
                    f"{path}, the file of --{flag}, has changed since the run began",
                    "Add --allow-code-change if the finished rollouts would come out the same",
                )

    def require_upstream_weights(self, evidence: Json) -> None:
        """An upstream may hold other weights under the same label."""
        if self._is_new:
            self.entries["upstream_weights"] = evidence
            return
        earlier = self._earlier("upstream_weights")
        changed = "the upstream's weights are not those that it was sampled from, by their"
        if fingerprint := earlier.get("fingerprint"):
            if fingerprint != evidence["fingerprint"]:
                raise self._refusal(f"{changed} fingerprint")
            if earlier.get("image_fingerprint") not in (None, evidence.get("image_fingerprint")):
                raise self._refusal(f"{changed} vision tower's fingerprint")
            return
        canary = earlier.get("canary")
        if canary and not _same_scores(canary, evidence["canary"]):
            raise self._refusal(f"{changed} scores for a test text")
        basis = "label and a test text, which a nearby checkpoint also passes" if canary else "label alone"
        _log.warning("The upstream's weights are taken for those of %s by their %s.", self._path, basis)

    def _earlier(self, key: str) -> Json:
        if not isinstance(entry := self.entries.get(key, {}), dict):
            raise self._refusal(f"the {key} of its first row is not what collect wrote")
        return entry

    def _refusal(self, change: str, remedy: str = "Restore that") -> DataError:
        return DataError(f"Cannot resume {self._path}: {change}. {remedy}, or give another --out.")


def _same_scores(earlier: Canary, now: Canary | None) -> bool:
    with suppress(TypeError, ValueError):  # The earlier scores come from a file.
        return now is not None and canaries_agree(earlier, now)
    return False
