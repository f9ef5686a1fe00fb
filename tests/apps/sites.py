"""The same two routes in Flask and in Django, one of them under a prefix."""

import django
import flask
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import include, path, re_path
from scratch import wait_at


def order(id):
    if id == 13:
        raise LookupError("unlucky")
    return "an order"


def report(name):
    wait_at("stuck")
    return "a report"


flask_app, orders = flask.Flask("sites"), flask.Blueprint("orders", "sites")
orders.get("/<int:id>")(order)
flask_app.register_blueprint(orders, url_prefix="/orders")
flask_app.get("/reports/<name>")(report)

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="for tests")
django.setup()
urlpatterns = [
    path("orders/", include([path("<int:id>", lambda _, id: HttpResponse(order(id)))])),
    re_path(r"^reports/(?P<name>\w+)$", lambda _, name: HttpResponse(report(name))),
]
django_asgi, django_wsgi = ASGIHandler(), WSGIHandler()
