"""HTTP/1.1: `Http1` reads a connection's requests, and each `Http1Exchange` writes its response."""

from app_supervisor.doors.net.http1.parsing import Http1
from app_supervisor.doors.net.http1.responses import Http1Exchange

__all__ = ["Http1", "Http1Exchange"]
