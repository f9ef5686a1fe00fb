"""HTTP/2 for callers: many streams on one connection, none of which can hold back another."""

from app_supervisor.doors.net.http2.receiving import Http2
from app_supervisor.doors.net.http2.sending import Http2Stream
from app_supervisor.doors.net.http2.web_stream import WebStream

__all__ = ["Http2", "Http2Stream", "WebStream"]
