"""Calls to gRPC servicers. Where gRPC leaves a choice, this follows grpcio's threaded and asyncio servers."""

import functools
from collections.abc import Callable

from app_protos.link_pb2 import Frame
from app_worker.runtime.link_call import CallHost, LinkCall


@functools.cache
def adapter() -> Callable[[CallHost, Frame, bytes], LinkCall]:
    """Import `ServicerCall` on first use, so that an app with no servicer doesn't load grpcio."""
    from app_worker.runtime.adapters.servicers.methods import ServicerCall

    return ServicerCall
