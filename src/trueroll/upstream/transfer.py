"""An update of several calls, and which tensors each upstream has missed. No I/O.

vLLM and SGLang write into the live model, so an upstream that fails one call holds weights that no version
names. A later call that succeeds does not mend that, unless it brings the very tensors that were missed.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from trueroll.upstream.router import Member

UNNAMED = ""  # Tensors whose names we were not told. Only a later update without a failure makes up for them.


@dataclass
class Transfer:
    in_session: bool = False  # From the call that begins one to the call that ends it.
    version: str | None = None  # The last that the trainer named.
    names: set[str] = field(default_factory=set)  # Of all that was written.
    failed: set[Member] = field(default_factory=set)

    def record_write(self, member: Member, names: Collection[str], *, success: bool) -> None:
        self.names.update(names or [UNNAMED])
        if success:
            member.lacks.difference_update(names)
        else:
            self.failed.add(member)
            member.lacks.update(names or [UNNAMED])

    def record_loss(self, member: Member) -> None:
        """It did not bring the update to its end, so none of what it was sent can be relied on."""
        self.failed.add(member)
        member.lacks |= self.names

    def holders(self, members: Collection[Member]) -> list[Member]:
        """At the end: those that have all of the new weights."""
        for member in members:
            if self.names and member not in self.failed:
                member.lacks.discard(UNNAMED)
                if UNNAMED in self.names:  # Such an update is taken to be a whole one.
                    member.lacks.clear()
        return [member for member in members if self.names and not member.lacks]


def next_version(version: str) -> str:
    """For weights that came with no version: "7" is followed by "7+1", and that by "7+2"."""
    stem, plus, count = version.rpartition("+")
    return f"{stem}+{int(count) + 1}" if plus and count.isdecimal() else f"{version}+1"
