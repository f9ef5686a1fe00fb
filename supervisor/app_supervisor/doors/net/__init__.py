"""Connections and protocols, with no notion of an app.

A `listener` accepts each `connection`, whose driver (`http1`, `http2`, `websocket`) turns its bytes into an
`exchange` for a door. Libraries parse HTTP and WebSockets. `rpc` reads gRPC's framing itself.
"""
