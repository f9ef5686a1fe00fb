"""What a caller may ask of a listener. docs/limits.md states each of these."""

HEAD_BYTES = 64 << 10
"""The largest request line and headers together, or gRPC metadata."""

IDLE_SECONDS = 75.0
"""The wait for the next request's head. It is above load balancers' own limits, so that they close first."""

HTTP2_IDLE_SECONDS = 3600.0
"""The idle limit for an HTTP/2 connection that has been used. gRPC clients close theirs after half this."""

PATIENCE_SECONDS = 60.0
"""After how long a client counts as silent, until its request reaches an app and its `timeout`."""

FAR_BEHIND_BYTES = 64 << 10
"""With more than this to read, a client may be slow to answer a ping or to send more, and still be there."""

CLOSING_SECONDS = 10.0
"""How long a peer has for its part of a TLS handshake, a GOAWAY or a close."""

STREAMS = 100_000
"""The most streams on one HTTP/2 connection.

It is above what hung apps can hold, so that their calls can't block those to healthy apps.
"""

STREAM_ALLOWANCE_BYTES = 16 << 20
"""Memory for one connection's streams that no app's caps cover. Each costs its head, plus 1 KiB."""

WEBSOCKET_MESSAGE_BYTES = 16 << 20

WEBSOCKET_PING_SECONDS = 20.0
"""The interval between pings, which is also the time allowed for the answer to one."""
