"""Loading and unloading LoRA adapters, in vLLM's, SGLang's, prime-rl's and SkyRL's forms."""

import os

from starlette.responses import PlainTextResponse, Response

from trueroll.core import RequestError, UpdateResult
from trueroll.protocols import sglang, vllm
from trueroll.protocols.wire import Json, Name, Wire, not_overflow
from trueroll.server.frame import Served, protocol_router, reply
from trueroll.server.service import Service

vllm_router = protocol_router(vllm.error_body, "operator")
sglang_router = protocol_router(sglang.error_body, "operator")


class Unload(Wire):
    lora_name: Name


class Load(Unload):
    lora_path: Name
    load_inplace: bool = False


@vllm_router.post("/v1/load_lora_adapter")
async def load(body: Load, service: Served) -> Response:
    _raise_failure(await _load(service, body, body.load_inplace))
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@vllm_router.post("/v1/unload_lora_adapter")
async def unload(body: Unload, service: Served) -> Response:
    _raise_failure(await service.backend.unload_adapter(body.lora_name))
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


@sglang_router.post("/load_lora_adapter")
@sglang_router.post("/skyrl/v1/load_lora_adapter")
async def load_or_replace(body: Load, service: Served) -> Response:
    """SGLang and prime-rl share the first path. prime-rl and SkyRL reload one name at each step."""
    results = await _load(service, body, replace=True)
    # prime-rl tries again after a 404, as a shared file system may be slow to show the folder.
    return _report(service, results, 400 if os.path.isdir(body.lora_path) else 404)


@sglang_router.post("/unload_lora_adapter")
async def unload_for_sglang(body: Unload, service: Served) -> Response:
    try:
        results = await service.backend.unload_adapter(body.lora_name)
    except RequestError as error:
        results = [UpdateResult("engine", False, str(error))]
    return _report(service, results)


async def _load(service: Service, body: Load, replace: bool) -> list[UpdateResult]:
    service.check_available()
    if not body.lora_path or "\0" in body.lora_path:
        raise RequestError("lora_path is empty or holds a NUL; name the adapter's folder.", "lora_path")
    service.expects_adapters = True  # Even if this fails: its client may go on to name the adapter.
    return await service.backend.load_adapter(body.lora_name, body.lora_path, replace)


def _failure(results: list[UpdateResult]) -> str:
    return " ".join(not_overflow(one.message) for one in results if not one.success)


def _raise_failure(results: list[UpdateResult]) -> None:
    if message := _failure(results):
        raise RequestError(message)


def _report(service: Service, results: list[UpdateResult], failed: int = 400) -> Response:
    message = _failure(results)
    report: Json = {"success": not message, "error_message": message, "status": "error" if message else "ok"}
    return reply(report | {"loaded_adapters": service.backend.info.adapters}, failed if message else 200)
