"""What a caller may ask of a listener. docs/listeners.md states each of these."""

HEAD_BYTES = 64 << 10
"""A request's line and headers, or a gRPC call's metadata."""

IDLE_SECONDS = 75.0
"""For the next request's head. A load balancer's limit is shorter, so that it is the one to close."""

HTTP2_IDLE_SECONDS = 3600.0
"""The same, once an HTTP/2 connection has been used. A gRPC client gives up its own after half this."""

PATIENCE_SECONDS = 60.0
"""Without progress, sending or reading, for a request that has not reached an app and its `timeout`."""

CLOSING_SECONDS = 10.0
"""For a peer to do its part of a TLS handshake, a GOAWAY or a close."""

STREAMS = 100_000
"""On one HTTP/2 connection. It is above what hung apps can hold, or they would block the healthy ones."""

STREAM_ALLOWANCE_BYTES = 16 << 20
"""For those of an HTTP/2 connection's streams that no app's caps cover. Each costs its head, and 1 KiB."""

WEBSOCKET_MESSAGE_BYTES = 16 << 20

WEBSOCKET_PING_SECONDS = 20.0
"""Between pings, and for the answer to one."""
