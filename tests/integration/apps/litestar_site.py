import hashlib
from typing import Annotated

from litestar import Litestar, Request, get, post
from litestar.config.cors import CORSConfig
from litestar.config.csrf import CSRFConfig
from litestar.datastructures import UploadFile
from litestar.enums import RequestEncodingType
from litestar.middleware.session.client_side import CookieBackendConfig
from litestar.params import Body


@get("/visits", sync_to_thread=True)
def visits(request: Request) -> int:
    request.session["visits"] = request.session.get("visits", 0) + 1
    return request.session["visits"]


@post("/upload")
async def upload(data: Annotated[UploadFile, Body(media_type=RequestEncodingType.MULTI_PART)]) -> list[str]:
    return [data.filename, hashlib.sha256(await data.read()).hexdigest()]


app = Litestar(
    [visits, upload],
    cors_config=CORSConfig(allow_origins=["https://shop.example"], allow_credentials=True),
    csrf_config=CSRFConfig(secret="s" * 32),
    middleware=[CookieBackendConfig(secret=b"s" * 32).middleware],
)
