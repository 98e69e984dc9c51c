"""Prometheus metrics: under vLLM's names, which trainers and routers already read, and our own."""

import re
import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from trueroll.core import Backend, Sample
from trueroll.core.errors import printable
from trueroll.episodes import Episodes

_LABELS = ("model_name", "engine")
_FINISH_REASONS = ("stop", "length", "abort")
_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class Metrics:
    def __init__(self, backend: Backend, model_name: str, episodes: Episodes | None = None) -> None:
        self._backend, self._episodes = backend, episodes
        self._labels = (model_name, "0")
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._finished = Counter(
            "vllm:request_success", "Samples ended.", (*_LABELS, "finished_reason"), registry=self._registry
        )
        for reason in _FINISH_REASONS:
            self._finished.labels(*self._labels, reason)
        self._first_token = self._histogram("time_to_first_token", "Until a streamed sample's first token.")
        self._next_token = self._histogram("inter_token_latency", "Between a streamed sample's tokens.")
        self._latency = self._histogram("e2e_request_latency", "Until a sample's end.")

    def _histogram(self, name: str, text: str) -> Histogram:
        histogram = Histogram(
            f"vllm:{name}_seconds", text, _LABELS, registry=self._registry, buckets=_BUCKETS
        )
        return histogram.labels(*self._labels)

    def observer(self, streaming: bool) -> Callable[[int, Sample], None]:
        """Times one call, given each of its pieces and the position of the piece's request."""
        start = time.monotonic()
        latest: dict[tuple[int, int], float] = {}

        def observe(position: int, piece: Sample) -> None:
            now = time.monotonic()
            if streaming and piece.token_ids:
                if (before := latest.get((position, piece.index))) is None:
                    self._first_token.observe(now - start)
                else:
                    self._next_token.observe((now - before) / len(piece.token_ids))
                latest[position, piece.index] = now
            if piece.finish_reason:
                self._latency.observe(now - start)
                self._finished.labels(*self._labels, piece.finish_reason).inc()

        return observe

    def collect(self) -> Iterator[Metric]:
        yield from self._load_metrics()
        yield from self._version_metrics()
        if self._episodes is not None:
            yield from self._episode_metrics(self._episodes)

    def _load_metrics(self) -> Iterator[Metric]:
        stats = self._backend.stats()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        usage = stats.kv_tokens_used / max(stats.kv_tokens_total, 1)
        for family, name, text, value in (
            (gauge, "num_requests_running", "Samples running.", stats.running),
            (gauge, "num_requests_waiting", "Samples waiting.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Share of the KV pool in use, from 0 to 1.", usage),
            (counter, "prompt_tokens", "Prompt tokens received.", stats.prompt_tokens),
            (counter, "generation_tokens", "Tokens sampled.", stats.generated_tokens),
            (counter, "num_preemptions", "Samples preempted.", stats.preemptions),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", stats.prompt_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found in the cache.", stats.cached_tokens),
        ):
            yield self._metric(family, f"vllm:{name}", text, value)
        size = {str(stats.kv_tokens_total): 1}
        yield self._metric_by(gauge, "vllm:cache_config_info", "The KV pool.", "kv_cache_size_tokens", size)

    def _version_metrics(self) -> Iterator[Metric]:
        version, gauge = self._backend.info.weight_version, GaugeMetricFamily
        label = {printable(version): 1}
        yield self._metric_by(gauge, "trueroll:weight_version_info", "The weights served.", "version", label)
        if re.fullmatch(r"[0-9]{1,15}", version):
            yield self._metric(gauge, "trueroll:weight_version", "The version, if a number.", int(version))

    def _episode_metrics(self, episodes: Episodes) -> Iterator[Metric]:
        stats, totals = episodes.stats(), episodes.store.activity.totals()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for family, name, text, value in (
            (counter, "started", "Episodes begun.", totals.started),
            (gauge, "open", "Episodes that are not closed.", stats["open"]),
            (counter, "closed", "Episodes closed.", totals.closed),
            (counter, "evicted", "Episodes lost while open, for want of memory.", stats["evicted"]),
            (counter, "rewarded", "Episodes begun here that have a reward.", totals.rewarded),
            # Rewards may be negative, and Prometheus takes a counter that falls for a restart.
            (gauge, "reward_sum", "The sum of those episodes' latest rewards.", totals.reward_sum),
        ):
            yield self._metric(family, f"trueroll:episodes_{name}", text, value)
        turns = dict.fromkeys(_FINISH_REASONS, 0) | totals.turns
        yield self._metric_by(counter, "trueroll:turns", "Turns recorded.", "finished_reason", turns)
        yield self._metric_by(counter, "trueroll:forks", "Turns that began a branch.", "cause", totals.forks)

    def _metric(self, family: _Family, name: str, text: str, value: float) -> Metric:
        metric = family(name, text, labels=_LABELS)
        metric.add_metric(self._labels, value)
        return metric

    def _metric_by(
        self, family: _Family, name: str, text: str, label: str, values: Mapping[str, float]
    ) -> Metric:
        metric = family(name, text, labels=(*_LABELS, label))
        for key, value in values.items():
            metric.add_metric((*self._labels, key), value)
        return metric

    def text(self) -> bytes:
        return generate_latest(self._registry)
