import hashlib

import falcon
import falcon.asgi


class Visits:
    def on_get(self, request, response):
        response.media = int(request.cookies.get("visits", 0)) + 1
        response.set_cookie("visits", str(response.media), secure=False)


class AsyncVisits(Visits):
    async def on_get(self, request, response):
        super().on_get(request, response)


class Upload:
    def on_post(self, request, response):
        for part in request.get_media():
            response.media = [part.filename, hashlib.sha256(part.stream.read()).hexdigest()]


class AsyncUpload:
    async def on_post(self, request, response):
        async for part in await request.get_media():
            response.media = [part.filename, hashlib.sha256(await part.stream.read()).hexdigest()]


def create(interface):
    kind, visits, upload = {
        "wsgi": (falcon.App, Visits, Upload),
        "asgi": (falcon.asgi.App, AsyncVisits, AsyncUpload),
    }[interface]
    app = kind(middleware=falcon.CORSMiddleware(allow_origins="https://shop.example", allow_credentials="*"))
    app.add_route("/visits", visits())
    app.add_route("/upload", upload())
    return app


asgi = create("asgi")
