"""An app's gRPC servicers: the stand-in server that they are added to, and the methods that they offer."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from app_protos import report_pb2

_KINDS = (("unary_unary", "unary_stream"), ("stream_unary", "stream_stream"))


class CallDetails(NamedTuple):
    """A `grpc.HandlerCallDetails`."""

    method: str
    invocation_metadata: Any


class Method:
    """One `grpc.RpcMethodHandler`."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler
        self.takes_stream = bool(handler.request_streaming)
        self.streams = bool(handler.response_streaming)
        self.func: Callable[..., Any] = getattr(handler, _KINDS[self.takes_stream][self.streams])
        self.is_async = inspect.iscoroutinefunction(self.func) or inspect.isasyncgenfunction(self.func)


class Servicers:
    """Takes the place of the server in `add_..._to_server(servicer, server)`."""

    def __init__(self, interceptors: Iterable[Any] = ()) -> None:
        self.methods: dict[str, Method] = {}
        self.interceptors = list(interceptors)
        kinds = {inspect.iscoroutinefunction(one.intercept_service) for one in self.interceptors}
        if len(kinds) > 1:
            raise TypeError("grpc_interceptors must be all of grpc's kind, or all of grpc.aio's")
        self.async_interceptors = True in kinds

    def add_registered_method_handlers(self, service_name: str, method_handlers: Mapping[str, Any]) -> None:
        for name, handler in method_handlers.items():
            self.methods[f"/{service_name}/{name}"] = self._checked(name, handler)

    def add_generic_rpc_handlers(self, generic_rpc_handlers: Sequence[Any]) -> None:
        for generic in generic_rpc_handlers:
            for path in _paths_of(generic):
                if path not in self.methods and (handler := generic.service(CallDetails(path, ()))):
                    self.methods[path] = self._checked(path, handler)

    def _checked(self, name: str, handler: Any) -> Method:
        method = Method(handler)
        if method.is_async and self.interceptors and not self.async_interceptors:
            raise TypeError(f"{name} is async, so grpc_interceptors must be grpc.aio.ServerInterceptors")
        return method

    def intercept(self, details: CallDetails) -> Any:
        """Find a method's handler through the interceptors. If they are async, the result must be awaited."""
        step = self._find_handler_async if self.async_interceptors else self._find_handler
        for interceptor in reversed(self.interceptors):
            step = functools.partial(interceptor.intercept_service, step)
        return step(details)

    def _find_handler(self, details: CallDetails) -> Any:
        method = self.methods.get(details.method)
        return method and method.handler

    async def _find_handler_async(self, details: CallDetails) -> Any:
        return self._find_handler(details)

    def describe(self, manifest: report_pb2.Manifest) -> None:
        files: dict[str, bytes] = {}
        for path, method in self.methods.items():
            described = manifest.methods.add(
                name=path, streams=method.streams, takes_stream=method.takes_stream
            )
            _, service_name, name = path.split("/", 2)
            if (service := _descriptor(service_name)) and (declared := service.methods_by_name.get(name)):
                _add_file(service.file, files)
                # The front keeps no copy of a client's stream, so such a call can't be sent again.
                described.idempotent = (
                    bool(declared.GetOptions().idempotency_level) and not method.takes_stream
                )
        manifest.proto_files.extend(files.values())


def _paths_of(generic: Any) -> list[str]:
    """List a generic handler's methods, since the front routes by method. grpcio has no public way to."""
    if (paths := getattr(generic, "_method_handlers", None)) is not None:
        return list(paths)
    if service := hasattr(generic, "service_name") and _descriptor(generic.service_name()):
        return [f"/{service.full_name}/{method.name}" for method in service.methods]
    raise TypeError(
        f"the methods of {type(generic).__name__} can't be listed; "
        "make it with grpc.method_handlers_generic_handler"
    )


def _descriptor(service: str) -> Any:
    """The service's protobuf descriptor, or None if it has no .proto file."""
    try:
        from google.protobuf import descriptor_pool  # the app's own, if it has one

        return descriptor_pool.Default().FindServiceByName(service)
    except (ImportError, KeyError):
        return None


def _add_file(file: Any, files: dict[str, bytes]) -> None:
    if file.name not in files:
        for imported in file.dependencies:
            _add_file(imported, files)
        files[file.name] = file.serialized_pb
