"""What the front knows of one handler or HTTP route."""

from app_protos.report_pb2 import Handler
from app_supervisor.detection.track_record import TrackRecord


class Endpoint:
    def __init__(self, name: str, handler: Handler, timeout: float, record: TrackRecord) -> None:
        self.name = name  # a handler's, or a route's such as `GET /orders/{id}`
        self.streams = handler.streams
        self.takes_stream = handler.takes_stream
        self.idempotent = handler.idempotent
        self.encoding = handler.reply.encoding
        self.message_type = handler.reply.message_type
        self.timeout = timeout
        self.record = record
