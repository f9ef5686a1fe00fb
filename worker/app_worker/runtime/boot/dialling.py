"""Dial the front."""

import asyncio
import socket

from app_protos.transport.link import Link
from app_protos.transport.link_stream import Dialling


async def carry(link: Link, name: str, token: str) -> None:
    """Connect to the front's abstract socket `name`, and carry the link's frames until the stream ends."""
    (sock := socket.socket(socket.AF_UNIX)).connect(f"\0{name}")  # uvloop can't dial an abstract name
    _, stream = await asyncio.get_running_loop().create_unix_connection(
        lambda: Dialling(link, token), sock=sock
    )
    if error := await stream.closed:
        raise error
