"""The ASGI application."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from trueroll import __version__
from trueroll.protocols import vllm
from trueroll.protocols.wire import StatusError
from trueroll.server.episode_ids import routed_before_decoding
from trueroll.server.frame import error_reply
from trueroll.server.routes import ROUTERS
from trueroll.server.service import Service


def create_app(service: Service) -> FastAPI:
    # FastAPI's own schema and documentation pages would pass by the key; status.py serves the schema.
    app = FastAPI(title="trueroll", version=__version__, openapi_url=None)
    app.state.service = service
    app.add_middleware(routed_before_decoding)
    for router in ROUTERS:
        app.include_router(router)

    @app.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> Response:
        message = f"There is no route {http.method} {http.scope['path']:.200}; /openapi.json lists them all."
        response = error_reply(http, StatusError(error.status_code, message), vllm.error_body)
        response.headers.update(error.headers or {})
        return response

    return app
