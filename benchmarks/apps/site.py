"""A Flask site, for gunicorn, Granian and the supervisor alike."""

from flask import Flask, request

app = Flask(__name__)


@app.post("/hello")
def hello() -> bytes:
    return b"hello"


@app.post("/echo")
def echo() -> bytes:
    return request.get_data()
