"""Django with a prefix of its own, under each interface."""

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path, reverse

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], FORCE_SCRIPT_NAME="/api")
urlpatterns = [path("where", lambda request: HttpResponse(reverse("where")), name="where")]
asgi, wsgi = get_asgi_application(), get_wsgi_application()
