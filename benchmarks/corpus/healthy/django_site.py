"""A Django project in one call."""

from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.urls import path

urlpatterns: list[Any] = []


def django_site(views: dict[str, Callable[..., Any]], server: str) -> Any:
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    urlpatterns.extend(path(route, view) for route, view in views.items())
    return get_wsgi_application() if server == "gunicorn" else get_asgi_application()
