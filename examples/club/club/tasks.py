from celery import Celery
from django.core.mail import send_mail

app = Celery("club")
app.config_from_object("django.conf:settings", namespace="CELERY")


@app.task
def welcome(name):
    send_mail(f"Welcome, {name}", "You are a member now.", "club@example.com", [f"{name}@example.com"])
