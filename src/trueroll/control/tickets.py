"""Which label each token of an upstream's reply gets."""

from collections.abc import Sequence

from trueroll.control.labels import adapter_label, base_label
from trueroll.control.replicas import Replica
from trueroll.core import WeightSpan
from trueroll.core.result import add_span


class Ticket:
    """One attempt at a sample, on one replica. The weights may change while it runs, but not the adapter.

    `adapter_loads` is None for the base, and 0 for an adapter that was never loaded through the gateway.
    """

    def __init__(self, replica: Replica, adapter_loads: int | None = None) -> None:
        self._replica = replica
        self._adapter_loads = adapter_loads
        self._first_tenure = len(replica.tenures) - 1
        self.tracked: list[WeightSpan] = []  # By the label that the replica had when each token arrived.
        self._arrivals = 0

    def track(self, num_tokens: int) -> None:
        """The reply has this many tokens now."""
        start = self.tracked[-1].end if self.tracked else 0
        if num_tokens > start:
            self._arrivals += 1
            add_span(
                self.tracked, WeightSpan(self._label(self._replica.tenures[-1].label), start, num_tokens)
            )

    def spans(self, named: Sequence[WeightSpan] | None) -> list[WeightSpan] | None:
        """The labels of a reply that has named these versions. None if its weights cannot be told."""
        tenures = self._replica.tenures[self._first_tenure :]
        labels = {tenure.own_version: tenure.label for tenure in tenures}
        own_versions = [self._own_version(span) for span in named or ()]
        if not labels.keys() >= set(own_versions):
            return None
        is_ambiguous = any(labels[tenure.own_version] != tenure.label for tenure in tenures)
        if named and not is_ambiguous:
            spans: list[WeightSpan] = []
            for span, own_version in zip(named, own_versions, strict=True):
                reload_suffix = "" if self._adapter_loads else span.version.removeprefix(own_version)
                label = self._label(labels[own_version]) + reload_suffix
                add_span(spans, span._replace(version=label))
            return spans
        # The time of arrival says nothing about a reply that arrives whole, after an update.
        crossed_update = tenures[0].label != tenures[-1].label
        has_late_start = not self.tracked or self.tracked[0].version != self._label(tenures[0].label)
        return None if crossed_update and has_late_start and self._arrivals <= 1 else self.tracked

    def _own_version(self, span: WeightSpan) -> str:
        return span.version if self._adapter_loads is None else base_label(span.version)

    def _label(self, base: str) -> str:
        return adapter_label(base, self._adapter_loads or 0)
