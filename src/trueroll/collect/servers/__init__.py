"""Environments that run as servers: NeMo Gym's two kinds, and OpenEnv's."""

import json
from contextlib import suppress

from trueroll.collect.servers.base import EnvironmentServer
from trueroll.collect.servers.connection import Connection
from trueroll.collect.servers.gym import GymnasiumServer, ResourcesServer
from trueroll.collect.servers.openenv import OpenEnvServer


async def find_server(url: str) -> EnvironmentServer:
    """Tells the kind of server by its routes. A GET of a route that takes only POST gets 405."""
    connection = Connection(url)
    async with connection.opened():
        status, body = await connection.probe("schema")
        schemas = None
        with suppress(ValueError):
            schemas = json.loads(body) if status == 200 else None
        if isinstance(schemas, dict) and isinstance(schemas.get("action"), dict):
            return await OpenEnvServer.open(connection, schemas["action"])
        statuses = [(await connection.probe(route))[0] for route in ("seed_session", "reset", "step")]
        return GymnasiumServer(connection) if statuses == [404, 405, 405] else ResourcesServer(connection)
