"""How an upstream was launched: its own settings, and how many ranks it has."""

import math
import re
from typing import Any

from trueroll.core import BackendError
from trueroll.core.params import is_integer
from trueroll.gateway.pool.balancer import Member
from trueroll.protocols.wire import Json

# SGLang lists its keys among its settings and in its command line, and vLLM its whole environment.
_SECRET = re.compile(r"api_?key|secret|password|(hf|auth|access)_token$|launch_command|_env$", re.IGNORECASE)


async def settings_of(member: Member) -> Json:
    """Its /server_info, without secrets. Asked once, since SGLang answers only between other work."""
    if member.settings is None:
        find = member.client.connection.find
        stated = await find("/server_info?config_format=json") or await find("/get_server_info")
        member.settings = _without_secrets(stated)
    return member.settings or {}


async def ranks_of(member: Member) -> int:
    factors: list[Any] = [(await member.client.connection.find("/get_world_size")).get("world_size")]
    if factors == [None]:
        settings = await settings_of(member)
        factors = [settings.get("tp_size"), settings.get("pp_size") or 1]
    if not all(is_integer(one) and one > 0 for one in factors):
        raise BackendError(
            f"The upstream {member.client.url} does not say how many ranks it has. Start vLLM with "
            "VLLM_SERVER_DEV_MODE=1."
        )
    return int(math.prod(factors))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(one) for name, one in value.items() if not _SECRET.search(name)}
    return list(map(_without_secrets, value)) if isinstance(value, list) else value
