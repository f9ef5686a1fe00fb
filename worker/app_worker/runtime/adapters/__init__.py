"""One adapter for each kind of call: a `LinkCall` whose `serve` runs that kind of app code."""

from app_protos.formats import web_request
from app_protos.link_pb2 import Frame
from app_worker.runtime.adapters import servicers, temporal
from app_worker.runtime.adapters.asgi.http_call import HttpCall
from app_worker.runtime.adapters.asgi.websocket_call import WebSocketCall
from app_worker.runtime.adapters.handlers import HandlerCall
from app_worker.runtime.adapters.wsgi.wsgi_call import WsgiCall
from app_worker.runtime.link_call import CallHost, LinkCall


def open_call(host: CallHost, frame: Frame, payload: bytes) -> LinkCall:
    """Choose the adapter for an OPEN frame. The front has checked the call against the manifest."""
    if packed := frame.request:
        request = web_request.unpack(packed)
        if host.app.wsgi is not None:
            return WsgiCall(host, frame, payload, request)
        return (HttpCall if request.method else WebSocketCall)(host, frame, payload, request)
    if frame.activity:
        return temporal.open_call(host, frame, payload)
    return (servicers.adapter() if frame.handler[0] == "/" else HandlerCall)(host, frame, payload)
