"""gRPC's standard reflection service, v1 and v1alpha. The two differ only in their names."""

from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from app_protos import gateway_pb2
from app_protos.transport import turns
from app_supervisor.doors.grpc import gateway, health_service
from app_supervisor.doors.grpc.builtin import read_request
from app_supervisor.doors.net.rpc import Rpc

Source = tuple[Iterable[str], DescriptorPool]
"""The full names of some services, and a pool that describes them."""

_SERVICES = ["grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"]
_STREAM_COST = 256 << 10  # its window, and a response that may wait for its reader


def _own_source(services: Iterable[str]) -> Source:
    pool = DescriptorPool()
    for module in (gateway_pb2, health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    v1 = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    v1.name, v1.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
    v1.ClearField("options")
    for message in v1.message_type:
        for field in message.field:
            if field.type_name:
                field.type_name = field.type_name.replace("v1alpha", "v1")
    for method in v1.service[0].method:
        method.input_type = method.input_type.replace("v1alpha", "v1")
        method.output_type = method.output_type.replace("v1alpha", "v1")
    pool.AddSerializedFile(v1.SerializeToString())
    return [*services, *_SERVICES], pool


class Reflection:
    def __init__(
        self,
        more: Callable[[Rpc], Iterable[Source]],
        own: Iterable[str] = (gateway.SERVICE, health_service.SERVICE),
    ) -> None:
        """`more` returns the services that a caller may see beside the listener's `own`."""
        self._own = _own_source(own)
        self._more = more
        self.methods: dict[bytes, Callable[[Rpc], None]] = {
            f"/{service}/ServerReflectionInfo".encode(): self._open for service in _SERVICES
        }

    def _open(self, rpc: Rpc) -> None:
        rpc.charge(_STREAM_COST)
        rpc.run(self._converse(rpc))
        rpc.end_at_drain(rpc.close)

    async def _converse(self, rpc: Rpc) -> None:
        while request := await read_request(rpc, ServerReflectionRequest, may_idle=True):
            await turns.wait(rpc.connection.group)
            rpc.send([self._answer(request, [self._own, *self._more(rpc)]).SerializeToString()])
            await rpc.drained()
        rpc.close()

    def _answer(self, request: ServerReflectionRequest, sources: list[Source]) -> ServerReflectionResponse:
        """Answer from the first pool that knows the requested file or symbol."""
        names = {name for names, _ in sources for name in names}
        response: ServerReflectionResponse
        for _, pool in sources:
            servicer: Any = ReflectionServicer(list(names), pool)
            (response,) = servicer.ServerReflectionInfo([request], None)
            if not response.HasField("error_response"):
                break
        return response
