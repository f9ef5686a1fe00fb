"""A stand-in for a geocoding service. It prints its port, and after POST /stall it answers nothing."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PLACES = {
    "accra": (5.56, -0.2),
    "lisbon": (38.72, -9.14),
    "osaka": (34.69, 135.5),
    "quito": (-0.22, -78.51),
}
answering = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        answering.wait()
        self.reply(PLACES.get(unquote(self.path[1:]).lower()))

    def do_POST(self) -> None:
        answering.clear()
        self.reply("stalled")

    def reply(self, value: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    answering.set()
    server = Server(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
