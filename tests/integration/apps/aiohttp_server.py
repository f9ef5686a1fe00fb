"""An aiohttp server on the port that its argument gives."""

import os
import sys
import time

from aiohttp import web
from scratch import await_at


async def pid(request):
    if gate := request.query.get("gate"):
        await await_at(gate)
    return web.json_response(os.getpid())


async def block_the_loop(request):
    time.sleep(600)


app = web.Application()
app.add_routes([web.get("/", pid), web.get("/block", block_the_loop)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
