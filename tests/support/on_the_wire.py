"""Clients that send exactly the bytes that a test gives them."""

import contextlib
import socket

import h2.config
import h2.connection
import h2.events
import h11

from app_protos.gateway_pb2 import CallRequest

WEBSOCKET = (
    "GET {} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


def dial(address, data=b"", receive_buffer=0):
    host, port = address.rsplit(":", 1)
    client = socket.socket()
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.settimeout(60)
    client.connect((host, int(port)))
    client.sendall(data)
    return client


def read_to_end(client):
    pieces = []
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(1 << 20):
            pieces.append(piece)
    return b"".join(pieces)


def read_until(client, ending):
    data = b""
    while not data.endswith(ending):
        byte = client.recv(1)
        assert byte, data
        data += byte
    return data


def responses(data, *methods):
    """Each as (status, headers, body), by a parser that neither server uses. A torn one has no body."""
    found = []
    for method in methods:
        if not data:
            break
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
        parser.receive_data(data)
        parser.receive_data(b"")
        head, body = parser.next_event(), b""
        while isinstance(head, h11.InformationalResponse):
            head = parser.next_event()
        try:
            while isinstance(event := parser.next_event(), h11.Data):
                body += event.data
        except h11.RemoteProtocolError:
            return [*found, (head.status_code, list(head.headers), None)]
        found.append((head.status_code, list(head.headers), body))
        data = parser.trailing_data[0]
    assert not data
    return found


def frame(opcode, payload=b"", final=True):
    """A client's WebSocket frame, whose mask of zeros changes nothing."""
    size = len(payload)
    length = bytes([0x80 | size]) if size < 126 else b"\xff" + size.to_bytes(8)
    return bytes([0x80 * final | opcode]) + length + bytes(4) + payload


def grpc_head(path="/app_supervisor.v1.Gateway/Call", **more):
    head = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
    head |= {"content-type": "application/grpc", "te": "trailers"}
    return list((head | {name.replace("_", "-"): value for name, value in more.items()}).items())


def grpc_message(message=None, flag=0, **fields):
    message = CallRequest(**fields).SerializeToString() if message is None else message
    return bytes([flag]) + len(message).to_bytes(4) + message


class Http2:
    """With hyper-h2, which shares no code with the doors. It gives the server credit only when told to."""

    def __init__(self, address, gives_credit=True):
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin-1"))
        self.h2.initiate_connection()
        self.socket = dial(address, self.h2.data_to_send())
        self.events = []
        self._gives_credit = gives_credit

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, head, body=b"", end=True):
        stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream, head)
        self.send(stream, body, end)
        return stream

    def send(self, stream, body, end=True):
        """Stops early if the server has answered."""
        while body and not self._has(stream, h2.events.StreamEnded | h2.events.StreamReset):
            if size := min(len(body), self.h2.local_flow_control_window(stream), 16384):
                self.h2.send_data(stream, body[:size])
                body = body[size:]
            else:
                assert self.receive()
        if end and not body:
            self.h2.end_stream(stream)
        self.socket.sendall(self.h2.data_to_send())

    def receive(self):
        """False once the server has closed."""
        self.socket.sendall(self.h2.data_to_send())
        data = self.socket.recv(1 << 20)
        for event in self.h2.receive_data(data):
            self.events.append(event)
            if isinstance(event, h2.events.DataReceived) and self._gives_credit:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        return bool(data)

    def _has(self, stream, kind):
        return [one for one in self.events if isinstance(one, kind) and one.stream_id == stream]

    def answer(self, stream):
        """Its headers with its trailers, and its body. The body is None if the stream was reset instead."""
        while not self._has(stream, h2.events.StreamEnded | h2.events.StreamReset):
            assert self.receive()
        blocks = self._has(stream, h2.events.ResponseReceived | h2.events.TrailersReceived)
        body = b"".join(event.data for event in self._has(stream, h2.events.DataReceived))
        fields = dict(pair for block in blocks for pair in block.headers)
        return fields, body if self._has(stream, h2.events.StreamEnded) else None
