"""The least that a gateway in Python can do: parse each JSON body or event, and write it out again."""

import sys

import aiohttp
import orjson
import uvloop
from aiohttp import web

JSON = {"Content-Type": "application/json"}


def rewritten(data):
    return orjson.dumps(orjson.loads(data))


async def application(upstream):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**22)

    async def forward(request):
        body = rewritten(await request.read())
        async with session.post(upstream + request.path, data=body, headers=JSON) as answer:
            if answer.content_type != "text/event-stream":
                return web.Response(body=rewritten(await answer.read()), headers=JSON)
            response = web.StreamResponse(headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for line in answer.content:
                if line.startswith(b"data: {"):
                    await response.write(b"data: %s\n\n" % rewritten(line[6:]))
            await response.write_eof(b"data: [DONE]\n\n")
            return response

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/{path:.*}", forward)
    return app


if __name__ == "__main__":
    port, upstream = sys.argv[1:]
    web.run_app(application(upstream), host="127.0.0.1", port=int(port), loop=uvloop.new_event_loop())
