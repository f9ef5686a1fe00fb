"""For gunicorn: WhiteNoise as it is set up for production, with no framework in front of it."""

import os
from importlib import import_module

from benchmarks.apps import wsgi_peer

app = import_module("whitenoise").WhiteNoise(wsgi_peer.app, root=os.environ["STATIC_ROOT"], prefix="static/")
