"""A Flask site, a gRPC servicer and a Temporal activity, each as written for its own server.

Only the last statement is for the supervisor.
"""

from typing import Any

import grpc
from flask import Flask, abort
from prices_pb2 import QuoteReply
from prices_pb2_grpc import PricesServicer, add_PricesServicer_to_server
from temporalio import activity
from temporalio.exceptions import ApplicationError

from app_worker import App

CENTS = {"kettle": 2450, "tray": 900}

site = Flask(__name__)


@site.get("/items/<name>")
def item(name: str) -> dict[str, object]:
    if name not in CENTS:
        abort(404)
    return {"name": name, "cents": CENTS[name]}


class Prices(PricesServicer):
    def Quote(self, request: Any, context: grpc.ServicerContext) -> Any:
        if request.item not in CENTS:
            context.abort(grpc.StatusCode.NOT_FOUND, "we don't sell that")
        return QuoteReply(cents=CENTS[request.item])


@activity.defn
def invoice(name: str, count: int) -> str:
    if name not in CENTS:
        raise ApplicationError("we don't sell that", non_retryable=True)
    return f"{count} x {name}: {count * CENTS[name] / 100:.2f}"


app = App(
    wsgi=site,
    grpc=lambda server: add_PricesServicer_to_server(Prices(), server),
    activities=[invoice],
)
