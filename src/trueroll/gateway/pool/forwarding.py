"""One operation, as each upstream is asked for it, and their answers as those of one engine."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from trueroll.control import operations as op
from trueroll.control.commands import Outcome, Verdict
from trueroll.core import RequestError, TruerollError
from trueroll.core.params import is_integer
from trueroll.gateway.clients.base import Client
from trueroll.gateway.clients.connection import NoRouteError
from trueroll.protocols.wire import Json

_PER_RANK_LISTS = ("serialized_named_tensors", "update_info")
_CHECKSUMS = ("checksums", "per_engine_checksum")
_QUICK_SECONDS = 60.0  # For the calls that move no weights, unless the pool's time-out is shorter.


async def ask(client: Client, operation: op.Operation, timeout: float) -> Outcome:
    if isinstance(operation, op.Pause | op.Resume | op.ResetCache | op.SetVersion):
        timeout = min(timeout, _QUICK_SECONDS)
    try:
        async with asyncio.timeout(timeout):
            return Outcome(Verdict.DONE, answer=await _call(client, operation))
    except TimeoutError:
        return Outcome(Verdict.LOST, f"It did not answer in {timeout:g} s (see --upstream-timeout).")
    except NoRouteError as error:
        return Outcome(Verdict.NO_ROUTE, f"It has no route for this, or finds no such thing. {error}")
    except TruerollError as error:
        return Outcome(Verdict.REFUSED if isinstance(error, RequestError) else Verdict.LOST, str(error))


async def _call(client: Client, operation: op.Operation) -> Any:
    """The operations that every kind of server has are put in its own dialect. The rest go as they came."""
    match operation:
        case op.Pause():
            return await client.pause(operation.mode)
        case op.Resume():
            return await client.resume()
        case op.ResetCache():
            return await client.reset_prefix_cache(running=operation.running, external=operation.external)
        case op.SetVersion():
            return await client.set_weight_version(operation.version)
        case op.LoadWeights(version=str(version)):
            return await client.load_weights(operation.path, version, from_group=operation.from_group)
        case op.UnloadAdapter(call=None):
            return await client.unload_adapter(operation.name)
    assert operation.call, "any other operation comes from a client's call"
    return await client.relay(operation.call)


def depends_on_ranks(operation: op.Operation) -> bool:
    return bool(operation.call) and ("rank_offset" in _group(operation) or bool(_per_rank_list(operation)))


def split_by_rank(operation: op.Operation, ranks: Sequence[int]) -> list[op.Operation]:
    """Each upstream's share, given how many ranks each has."""
    call = operation.call
    assert call
    starts, total = [0, *accumulate(ranks)][:-1], sum(ranks)

    def changed(changes: Json) -> op.Operation:
        return replace(operation, call=replace(call, fields=call.fields | changes))

    if name := _per_rank_list(operation):
        payloads = call.fields[name]
        if len(payloads) == total:
            spans = zip(starts, ranks, strict=True)
            return [changed({name: payloads[start : start + count]}) for start, count in spans]
        if set(ranks) == {len(payloads)}:  # One replica's worth suits them all.
            return [operation] * len(ranks)
        raise RequestError(
            f"{name} has {len(payloads)} entries, and the upstreams have {total} ranks in all. Send one for "
            "each rank.",
            name,
        )
    group = _group(operation)
    offset = group["rank_offset"]
    size: Any = group.get("world_size", group.get("inference_world_size"))
    if not (is_integer(offset) and is_integer(size) and offset <= size - total):
        raise RequestError(
            f"The upstreams have {total} ranks in all, which do not fit from rank {offset!r:.40} into a "
            f"group of {size!r:.40}. Size the group by /get_world_size.",
            "world_size",
        )
    groups = [group | {"rank_offset": offset + start} for start in starts]
    return [changed(own if group is call.fields else {"init_info": own}) for own in groups]


def _group(operation: op.Operation) -> Json:
    if not (isinstance(operation, op.JoinGroup) and operation.call):
        return {}
    group = operation.call.fields.get("init_info")
    return group if isinstance(group, dict) else operation.call.fields


def _per_rank_list(operation: op.Operation) -> str | None:
    fields = operation.call.fields if operation.call else {}
    return next((name for name in _PER_RANK_LISTS if isinstance(fields.get(name), list)), None)


def merged_answer(answers: Sequence[Any]) -> Json:
    """What one engine with all these ranks would have answered."""
    objects = [answer for answer in answers if isinstance(answer, dict)]
    merged: Json = dict(objects[0]) if objects else {}
    for name in merged:
        values = [answer[name] for answer in objects if name in answer]
        if name in ("results", "ranks", "mismatches"):
            merged[name] = [item for value in values for item in value or ()]
        elif name == "match":
            merged[name] = all(values)
        elif name == "is_sleeping":
            merged[name] = any(values)
    return merged


def checksums_differ(first: Any, other: Any) -> bool:
    """The pool has one checksum only if all of its upstreams have the same."""
    are_objects = isinstance(first, dict) and isinstance(other, dict)
    return are_objects and any(first.get(name) != other.get(name) for name in _CHECKSUMS)
