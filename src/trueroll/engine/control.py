"""The engine's side of the control plane. Buckets are staged, and only a whole model swaps in."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar
from weakref import WeakKeyDictionary

from trueroll.control import operations as op
from trueroll.control.base import Activity, Control
from trueroll.control.updates import Step, Update, Updates
from trueroll.core import ModelError, PauseMode, RequestError
from trueroll.core.items import Json
from trueroll.engine.engine import Engine
from trueroll.engine.loop import NO_WEIGHTS
from trueroll.engine.transfer.gpu_room import GpuRoom
from trueroll.engine.transfer.receiver import Receiver, read_safetensors
from trueroll.engine.transfer.staging import Arrays
from trueroll.host.resources import out_of_memory_message
from trueroll.host.threads import DaemonThreads
from trueroll.protocols.wire import StatusError

T = TypeVar("T")

_PATIENCE = 600.0  # Seconds. It is longer than a gateway's, so that a gateway in front gives up first.
_UPDATED = "The weights are updated."
# A thread that waits for a trainer must neither use up a pool of threads, nor hold up our exit.
_THREADS = DaemonThreads(2**16, "trueroll-control")


@dataclass
class _Staged:
    tensors: Arrays = field(default_factory=dict)
    running: PauseMode = "recompute"
    failure: str | None = None  # Of a bucket, which took the earlier ones with it.


class EngineControl(Control):
    """Operations may overlap, so that a trainer that has stalled in a broadcast holds up no other.

    `transfer_backend` is for the groups of vLLM's protocol, whose requests name none.
    """

    def __init__(self, engine: Engine, transfer_backend: op.Collective | None = None) -> None:
        super().__init__(Updates(), _PATIENCE)
        self._engine = engine
        self._transfer_backend = transfer_backend
        self._receiver = Receiver(GpuRoom.of(engine.model))
        self._staged: WeakKeyDictionary[Update, _Staged] = WeakKeyDictionary()
        self._snapshot: dict[str, str] | None = None
        self._expects_adapters = bool(engine.info.adapters)

    @property
    def expects_adapters(self) -> bool:
        return self._expects_adapters or bool(self._engine.info.adapters)

    async def aclose(self) -> None:
        await super().aclose()
        self._receiver.close()

    def activity(self) -> tuple[Activity, str]:
        if self._engine.is_sleeping:
            return "asleep", ""
        if self._engine.stats().paused:
            return "paused", ""
        return ("stalled", NO_WEIGHTS) if self._engine.model.packed is None else ("serving", "")

    async def _perform(self, operation: op.Operation) -> op.Report:
        if operation.engine_refusal:
            raise operation.engine_refusal
        operation = self._updates.with_tensors(operation)
        step = self._updates.advance(operation, paused=self._engine.stats().paused)
        try:
            message = await self._run(operation, step)
            if step.closes and step.update:
                message = await self._commit(step.update, operation)
            return op.Report([op.Result("engine", True, message or "Done.")], self._answer(operation))
        except ModelError as error:
            # prime-rl tries again after a 404, as a shared file system may be slow to show the folder.
            is_absent = isinstance(operation, op.LoadAdapter) and not os.path.isdir(operation.path or "")
            return op.Report(
                [op.Result("engine", False, str(error))], failure_status=404 if is_absent else 400
            )
        finally:
            if isinstance(operation, op.Resume | op.GiveUp):  # After a failed update, the old weights go on.
                await self._engine.resume()

    async def _run(self, operation: op.Operation, step: Step) -> str | None:
        engine = self._engine
        match operation:
            case op.Pause():
                await engine.pause(operation.mode)
                if operation.clear_cache:
                    await engine.reset_prefix_cache()
            case op.ResetCache():
                await engine.reset_prefix_cache(running=operation.running)
            case op.SetVersion():
                if operation.vouched:
                    raise RequestError("This server is an engine, and has no upstreams.", "upstreams")
                if operation.abort_running:
                    await engine.abort()
                if step.update:
                    return op.STAGED
                await _in_thread(engine.relabel, operation.version)
            case op.LoadWeights():
                await self._load(operation)
                return _UPDATED
            case op.JoinGroup():
                await self._join(operation.rendezvous)
            case op.LeaveGroup():
                await _in_thread(self._receiver.leave, operation.group)
            case op.Bucket() if step.update:
                await self._stage(operation, step.update, is_last=step.closes)
                return op.STAGED
            case op.CheckWeights():
                await self._check(operation)
            case op.Sleep() if tags := operation.tags - {"cuda_graph"}:  # Ours go with the KV cache.
                await _in_thread(engine.sleep, operation.level, tags=tags, running=operation.running)
            case op.Wake() if operation.tags != {"cuda_graph"}:
                await _in_thread(engine.wake_up, operation.tags and operation.tags - {"cuda_graph"})
            case op.LoadAdapter(name=name, path=str(path)):
                self._expects_adapters = True  # Even if this fails, its client may go on to name the adapter.
                await _in_thread(engine.add_adapter, name, path, replace=operation.replace)
            case op.UnloadAdapter():
                await _in_thread(engine.remove_adapter, operation.name)
        return None

    def _answer(self, operation: op.Operation) -> Json:
        if operation.call and operation.call.path == "/collective_rpc":
            return {"results": [None]}
        match operation:
            case op.IsSleeping():
                return {"is_sleeping": self._engine.is_sleeping}
            case op.Wake() if self._engine.is_sleeping:
                return {"status": "sleeping"}
            case op.CheckWeights(baseline=dict(baseline)) | op.End(baseline=dict(baseline)):
                ours = self._checksums()
                mismatches = sorted(name for name in ours | baseline if ours.get(name) != baseline.get(name))
                return {"match": not mismatches, "mismatches": mismatches}
            case op.CheckWeights():
                rank = {"checksums": self._checksums(), "parallelism_info": [{"rank": 0}]}
                return {"checksums": self._checksums(), "ranks": [rank]}  # vLLM's form, and SGLang's.
        return {}

    async def _load(self, operation: op.LoadWeights) -> None:
        engine = self._engine
        is_pausing = operation.keep_pause and not engine.stats().paused
        if is_pausing:
            await engine.pause(operation.running)
        try:
            weights: str | Arrays = operation.path
            if op.PRIME_RL_GROUP in self._receiver.groups:  # The folder then holds no weights.
                weights = await _in_thread(self._receiver.receive_layers, op.PRIME_RL_GROUP)
            await self._update(weights, operation.version, operation.running)
        except Exception:
            if is_pausing:
                await engine.resume()
            raise

    async def _update(self, weights: str | Arrays, version: str | None, running: PauseMode) -> None:
        await _in_thread(self._engine.update_weights, weights, version=version, running=running)

    async def _join(self, where: op.Rendezvous) -> None:
        if (backend := where.backend or self._transfer_backend) is None:
            raise StatusError(
                404,
                """Weight transfer is off. Restart with --weight-transfer-config '{"backend": "nccl"}'.""",
            )
        try:
            # torch's own time-outs say more, and come first. But NCCL has none while a group forms.
            async with asyncio.timeout(3 * where.timeout + 60):
                await _in_thread(self._receiver.join, replace(where, backend=backend))
        except TimeoutError:
            raise ModelError("The group did not form in time. Check that every rank joins it.") from None

    async def _stage(self, bucket: op.Bucket, update: Update, *, is_last: bool) -> None:
        staged = self._staged.setdefault(update, _Staged())
        try:
            if bucket.call and isinstance(bucket.call.content, bytes):
                tensors = await _in_thread(read_safetensors, bucket.call.content)
            else:
                tensors = await _in_thread(self._receiver.receive, bucket)
        except Exception as error:
            staged.tensors, staged.failure = {}, str(error)
            raise
        if not (is_last or update is self._updates.open):
            raise ModelError("The update was ended or replaced while this bucket came. Send it all again.")
        if not staged.tensors.keys().isdisjoint(tensors):  # A body of safetensors announces no names.
            staged.tensors = {}  # The sender has started again, and the two must never be mixed.
        staged.tensors |= tensors
        staged.running = bucket.running

    async def _commit(self, update: Update, operation: op.Operation) -> str | None:
        staged = self._staged.pop(update, _Staged())
        if staged.tensors:
            try:
                await self._update(staged.tensors, update.version, staged.running)
            except ModelError as error:
                is_alone = isinstance(operation, op.Bucket) and not operation.is_whole_model
                hint = " If this is one bucket of several, pause first, or begin a weight update."
                raise ModelError(f"{error}{hint if is_alone else ''}") from None
            return _UPDATED
        if staged.failure:
            raise ModelError(f"A bucket of this update failed, so the old weights stay. {staged.failure}")
        if update.version is not None or not update.contents.is_empty:
            raise ModelError(op.NOTHING_CAME)
        return None

    async def _check(self, operation: op.CheckWeights) -> None:
        self._engine.require_weights()
        if operation.action == "snapshot":
            self._snapshot = self._checksums()
        elif operation.action == "reset":
            await _in_thread(self._engine.discard_weights)
        elif operation.action == "compare" and operation.baseline is None:
            if self._snapshot is None:
                raise RequestError("There is nothing to compare with. Take a snapshot first.", "action")
            if self._snapshot != self._checksums():
                raise ModelError(
                    f"The weights ({self._checksums()}) differ from the snapshot ({self._snapshot})."
                )

    def _checksums(self) -> dict[str, str]:
        """vLLM and SGLang have a checksum for each tensor, and we have one for the whole model."""
        return {"fingerprint": self._engine.fingerprint()}


async def _in_thread(work: Callable[..., T], *arguments: object, **keywords: object) -> T:
    try:
        return await asyncio.wrap_future(_THREADS.submit(work, *arguments, **keywords))
    except MemoryError as error:
        raise ModelError(f"The old weights stay. {out_of_memory_message(error)}") from None
