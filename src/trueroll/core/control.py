"""The control routes that a gateway passes on to every upstream, and what a call to each does. No I/O.

Pauses, cache resets, labels and updates from disk are not here: each kind of upstream is asked for those
in its own words (upstream/client.py).
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qs

import orjson

from trueroll.core.backend import Backend, UpdateResult
from trueroll.core.errors import RequestError
from trueroll.core.items import Json
from trueroll.core.params import is_integer


class Effect(Enum):
    NONE = auto()  # On the weights, and on whether the upstream can sample.
    JOIN = auto()  # Its ranks join the trainer's process group.
    BEGIN = auto()  # An update of several calls.
    WRITE = auto()
    END = auto()
    DISCARD = auto()  # The weights are overwritten with noise.
    SLEEP = auto()
    WAKE = auto()
    LOAD_ADAPTER = auto()
    UNLOAD_ADAPTER = auto()


class Route(NamedTuple):
    effect: Effect = Effect.NONE
    runs_code: bool = False  # The upstream unpickles what it is sent, or calls what it names.
    methods: tuple[str, ...] = ("POST",)
    joins_unpickling_group: bool = False  # vLLM unpickles what it finds at the address that the call names.


SAFETENSORS = "/update_weights_from_safetensors"  # The one body that is not JSON.
_EITHER = ("GET", "POST")

ROUTES = {
    # vLLM
    "/init_weight_transfer_engine": Route(Effect.JOIN, joins_unpickling_group=True),
    "/shutdown_weight_transfer_engine": Route(),
    "/start_weight_update": Route(Effect.BEGIN),
    "/start_draft_weight_update": Route(Effect.BEGIN),
    "/update_weights": Route(Effect.WRITE),
    "/finish_weight_update": Route(Effect.END),
    "/weight_checker": Route(),
    "/reset_encoder_cache": Route(),
    "/reset_mm_cache": Route(),
    "/sleep": Route(Effect.SLEEP),
    "/wake_up": Route(Effect.WAKE),
    "/is_sleeping": Route(methods=("GET",)),
    "/collective_rpc": Route(runs_code=True),
    "/v1/load_lora_adapter": Route(Effect.LOAD_ADAPTER),
    "/v1/unload_lora_adapter": Route(Effect.UNLOAD_ADAPTER),
    # What prime-rl and SkyRL add to it
    "/init_broadcaster": Route(Effect.JOIN, joins_unpickling_group=True),
    "/fetch_weights": Route(),
    "/skyrl/v1/load_lora_adapter": Route(Effect.LOAD_ADAPTER),
    # SGLang
    "/init_weights_update_group": Route(Effect.JOIN),
    "/destroy_weights_update_group": Route(),
    "/begin_weight_update": Route(Effect.BEGIN),
    "/update_weights_from_distributed": Route(Effect.WRITE),
    "/update_weights_from_tensor": Route(Effect.WRITE, runs_code=True),
    "/update_weights_from_ipc": Route(Effect.WRITE, runs_code=True),
    "/end_weight_update": Route(Effect.END),
    "/weights_checker": Route(methods=_EITHER),
    "/release_memory_occupation": Route(Effect.SLEEP, methods=_EITHER),
    "/resume_memory_occupation": Route(Effect.WAKE, methods=_EITHER),
    "/load_lora_adapter": Route(Effect.LOAD_ADAPTER),
    "/load_lora_adapter_from_tensors": Route(Effect.LOAD_ADAPTER, runs_code=True),
    "/unload_lora_adapter": Route(Effect.UNLOAD_ADAPTER),
    "/start_profile": Route(),
    "/stop_profile": Route(),
    # What slime and miles add to it
    "/pull_weights": Route(),
    "/post_process_weights": Route(),
    "/load_lora_adapter_from_distributed": Route(Effect.LOAD_ADAPTER),
    # trueroll
    SAFETENSORS: Route(Effect.WRITE),
}

# By the method that /collective_rpc names: vLLM's own, and those of SkyRL's and other worker extensions.
_RPC_EFFECTS = {
    r"start_(draft_)?weight_update": Effect.BEGIN,
    r"finish_weight_update": Effect.END,
    r"reset_weights": Effect.DISCARD,
    r"(update|load)_(weights?|named_param)": Effect.WRITE,
}
_PER_RANK_LISTS = ("serialized_named_tensors", "update_info")


@dataclass(frozen=True, kw_only=True)
class ControlCall:
    """A trainer's request. `fields` is its body as JSON, in which a pickle is only a string."""

    method: str
    path: str
    query: str = ""
    body: bytes | Path
    fields: Json

    @classmethod
    def read(cls, method: str, path: str, query: str, body: bytes) -> Self:
        try:
            fields = orjson.loads(body or b"{}")
        except orjson.JSONDecodeError as error:
            raise RequestError(f"The body cannot be read as JSON: {error}. Send one object.") from None
        if not isinstance(fields, dict):
            raise RequestError("The body is not a JSON object; send one.")
        return cls(method=method, path=path, query=query, body=body, fields=fields)

    def values(self, name: str) -> list[Any]:
        """What the query, or else the body, gives under this name."""
        found = parse_qs(self.query).get(name) or self.fields.get(name)
        return found if isinstance(found, list) else [] if found is None else [found]

    def text(self, name: str) -> str | None:
        return next(map(str, reversed(self.values(name))), None)

    @property
    def effect(self) -> Effect:
        if self.path == "/collective_rpc":
            method = str(self.fields.get("method"))
            return next((one for name, one in _RPC_EFFECTS.items() if re.search(name, method)), Effect.NONE)
        if self.path.endswith("_checker") and self.fields.get("action") in ("reset", "reset_tensors"):
            return Effect.DISCARD
        return ROUTES[self.path].effect

    @property
    def runs_code(self) -> bool:
        """vLLM's IPC handles are pickles, or the arguments of a function that rebuilds a tensor.

        They count wherever in the body they are, so that nothing rests on reading it as the upstream does.
        """
        return ROUTES[self.path].runs_code or b'"ipc_handles' in orjson.dumps(self.fields)

    @property
    def tensor_names(self) -> set[str]:
        """Those that it writes. Empty if it does not say."""
        lists = [info.get("names") for info in (self.fields, *self._update_infos())]
        return {str(name) for names in lists if isinstance(names, list) for name in names}

    @property
    def source_rank(self) -> str | None:
        """The trainer's rank that broadcasts a bucket of vLLM's. None for any other call."""
        return next((str(info.get("src") or 0) for info in self._update_infos()), None)

    @property
    def announces_more(self) -> bool:
        """A trainer that sends SGLang its weights in buckets has the cache flushed only after the last."""
        return self.fields.get("flush_cache") is False

    def _update_infos(self) -> list[Json]:
        arguments = self.fields.get("kwargs")
        found = (arguments if isinstance(arguments, dict) else self.fields).get("update_info")
        return [one for one in (found if isinstance(found, list) else [found]) if isinstance(one, dict)]

    @property
    def depends_on_ranks(self) -> bool:
        return "rank_offset" in self._group() or self._per_rank_list() is not None

    def split(self, ranks: Sequence[int]) -> list[Self]:
        """The call for each upstream, given how many ranks each has."""
        starts = [sum(ranks[:place]) for place in range(len(ranks))]
        if name := self._per_rank_list():
            payloads = self.fields[name]
            if len(payloads) == sum(ranks):
                parts = zip(starts, ranks, strict=True)
                return [self._with({name: payloads[start : start + count]}) for start, count in parts]
            if set(ranks) == {len(payloads)}:  # One replica's worth, which suits them all.
                return [self] * len(ranks)
            raise RequestError(
                f"{name} has {len(payloads)} entries, and the upstreams have {sum(ranks)} ranks in all. "
                "Send one for each rank.",
                name,
            )
        group = self._group()
        offset = group["rank_offset"]
        size: Any = group.get("world_size", group.get("inference_world_size"))
        if not (is_integer(offset) and is_integer(size) and 0 <= offset <= size - sum(ranks)):
            raise RequestError(
                f"The upstreams have {sum(ranks)} ranks in all, which do not fit from rank {offset!r:.40} "
                f"into a group of {size!r:.40}. Size the group by /get_world_size.",
                "world_size",
            )
        groups = [group | {"rank_offset": offset + start} for start in starts]
        return [self._with(one if group is self.fields else {"init_info": one}) for one in groups]

    def _group(self) -> Json:
        group = self.fields.get("init_info", self.fields)
        return group if self.effect is Effect.JOIN and isinstance(group, dict) else {}

    def _per_rank_list(self) -> str | None:
        return next((name for name in _PER_RANK_LISTS if isinstance(self.fields.get(name), list)), None)

    def _with(self, changes: Json) -> Self:
        fields = self.fields | changes
        return replace(self, fields=fields, body=orjson.dumps(fields))


class Forwarded(NamedTuple):
    results: list[UpdateResult]  # In the order of the upstreams.
    answer: Json  # What one engine would have answered, if all went well.
    failure_status: int  # The HTTP status, if not.


class Gateway(Backend):
    """A backend whose weights are in other servers."""

    @abstractmethod
    async def forward(self, call: ControlCall) -> Forwarded: ...

    @property
    @abstractmethod
    def has_only_trueroll(self) -> bool:
        """Whether all upstreams are servers of ours, which never unpickle."""

    @abstractmethod
    async def ranks(self) -> list[int]:
        """How many each upstream has. In a trainer's group they follow each other in this order."""

    @abstractmethod
    async def settings(self) -> Json:
        """Those of the first healthy upstream, as its /server_info gives them."""

    @abstractmethod
    async def may_be_adapter(self, name: str) -> bool:
        """Whether an upstream serves another model than the base under this name, or ever did."""

    @abstractmethod
    async def add_upstream(self, url: str, own_instance: str = "", *, with_key: bool = True) -> None:
        """Nothing changes if it is in the pool, or is the server that has `own_instance`.

        `with_key` says whether it is sent the upstreams' API key.
        """

    @abstractmethod
    async def remove_upstream(self, url: str) -> None: ...


def merged_answer(answers: Sequence[Any]) -> Json:
    """What one engine with all these ranks would have answered."""
    objects = [one for one in answers if isinstance(one, dict)]
    merged: Json = dict(objects[0]) if objects else {}
    for name in merged:
        values = [one[name] for one in objects if name in one]
        if name in ("results", "ranks", "mismatches"):
            merged[name] = [item for value in values for item in value or ()]
        elif name == "match":
            merged[name] = all(values)
        elif name == "is_sleeping":
            merged[name] = any(values)
    return merged
