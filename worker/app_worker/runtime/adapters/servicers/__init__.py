"""Calls to gRPC servicers. Where gRPC leaves a choice, it is that of grpcio's own two servers."""

import functools
import importlib
from collections.abc import Callable

from app_protos.link_pb2 import Frame
from app_worker.runtime.calls import Host, LinkCall


@functools.cache
def adapter() -> Callable[[Host, Frame, bytes], LinkCall]:
    """Imported on first use, so that an app with no servicer doesn't pay for grpcio."""
    return importlib.import_module(f"{__name__}.calls").ServicerCall  # type: ignore[no-any-return]
