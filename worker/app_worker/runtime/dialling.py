"""Dial the front: with ngh2, which is faster, or with grpcio in an environment that has only that."""

import asyncio
import socket
from typing import Any

from app_protos.carrier import has_ngh2
from app_protos.link import METHOD, TOKEN_HEADER, Link

if _HAS_NGH2 := has_ngh2():
    from app_protos.stream import Dialling
else:
    import grpc

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    # Bandwidth probes are pings, which a front that is stopped or starved of CPU would fail to answer.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
]


async def carry(link: Link, name: str, token: str) -> None:
    """Connect to the front's abstract socket `name`, and carry the link's frames until the stream ends."""
    if _HAS_NGH2:
        (sock := socket.socket(socket.AF_UNIX)).connect(f"\0{name}")  # uvloop can't dial an abstract name
        _, own = await asyncio.get_running_loop().create_unix_connection(
            lambda: Dialling(link, token), sock=sock
        )
        if error := await own.closed:
            raise error
    else:
        channel = grpc.aio.insecure_channel(f"unix-abstract:{name}", _OPTIONS)
        stream: Any = channel.stream_stream(METHOD)(metadata=((TOKEN_HEADER, token),))
        await link.run(stream.read, stream.write)
