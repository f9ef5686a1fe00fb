"""What our own gRPC services share: health, reflection and Admin. No app's caps cover their calls."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from app_protos.errors import CallError
from app_supervisor.doors.net.rpc import Rpc

M = TypeVar("M", bound=Message)

_LARGEST_REQUEST = 16 << 10


async def read_request(
    rpc: Rpc, kind: type[M], may_idle: bool = False, largest: int = _LARGEST_REQUEST
) -> M | None:
    """The next request, or None if the client has finished."""

    def admit(size: int, _: bytes) -> None:
        if size > largest:
            raise CallError("too_large", f"a request to this service may take {largest} bytes")
        rpc.charge(max(rpc.cost, 2 * size))

    message = await rpc.read_message(admit, may_idle)
    try:
        return None if message is None else kind.FromString(message)
    except DecodeError:
        raise CallError("invalid_request", f"the request is not a {kind.__name__}", code="INTERNAL") from None
