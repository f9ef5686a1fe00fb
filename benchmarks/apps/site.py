"""A Flask site, for gunicorn, Granian and the supervisor alike."""

from flask import Flask, Response, request

app = Flask(__name__)


@app.post("/hello")
def hello() -> bytes:
    return b"hello"


@app.post("/echo")
def echo() -> bytes:
    return request.get_data()


@app.post("/download/<int:mebibytes>")
def download(mebibytes: int) -> Response:
    piece = b"x" * (64 << 10)
    return Response(piece for _ in range(16 * mebibytes))
