import hashlib

import socketio

server = socketio.AsyncServer(
    async_mode="asgi", cors_allowed_origins=["https://shop.example"], cookie="session"
)
app = socketio.ASGIApp(server)


@server.event
async def connect(sid, environ):
    await server.emit("welcome", "session=" in environ.get("HTTP_COOKIE", ""), to=sid)


@server.event
async def digest(sid, data):
    return hashlib.sha256(data).hexdigest()
