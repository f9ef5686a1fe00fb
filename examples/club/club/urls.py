from django.contrib.auth.models import User
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from club.tasks import welcome


@require_POST
def join(request, name):
    _, is_new = User.objects.get_or_create(username=name)
    if is_new:
        welcome.delay(name)
    return JsonResponse({"members": User.objects.count()})


urlpatterns = [path("join/<slug:name>", join)]
