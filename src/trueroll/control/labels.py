"""What weights are called. Different weights never share a label.

Weights that come with no version, or under a version that other weights have had, get a count: "7" is
followed by "7+1", and that by "7+2". An adapter's tokens carry the base's label, and from its second load on
also the number of that load: "7#2".
"""

import re
import secrets

_COUNT = re.compile(r"(.*)\+([0-9]{1,18})", re.DOTALL)
_RELOAD = re.compile(r"#[0-9]+\Z")


class Labels:
    """A set of weights is known by its `identity`: a fingerprint, or whatever else tells it from others."""

    def __init__(self, label: str, identity: str) -> None:
        self.current = label
        self.identities = {label: identity}

    def __contains__(self, label: object) -> bool:
        return label in self.identities

    @property
    def identity(self) -> str:
        return self.identities[self.current]

    def propose(self, version: str | None, identity: str) -> str:
        """The label that `assign` would give."""
        label = _next_label(self.current) if version is None else version
        while self.identities.get(label, identity) != identity:
            label = _next_label(label)
        return label

    def assign(self, version: str | None, identity: str) -> str:
        """These weights are now the current ones. `version` is what their sender called them."""
        self.current = self.propose(version, identity)
        self.identities[self.current] = identity
        return self.current


def new_identity() -> str:
    """For weights of which we know only that they may differ from all others."""
    return secrets.token_hex(8)


def _next_label(label: str) -> str:
    counted = _COUNT.fullmatch(label)
    return f"{counted[1]}+{int(counted[2]) + 1}" if counted else f"{label}+1"


def version_asked_for(label: str) -> str:
    """The label without its count."""
    counted = _COUNT.fullmatch(label)
    return counted[1] if counted else label


def adapter_label(base: str, loads: int) -> str:
    return base if loads <= 1 else f"{base}#{loads}"


def base_label(label: str) -> str:
    """The base's part of an adapter's label."""
    return _RELOAD.sub("", label)
