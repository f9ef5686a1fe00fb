# From the repository's root: docker build -f deploy/docker/Dockerfile -t app-supervisor .
FROM python:3.12-slim-bookworm

COPY . /srv/source
RUN python3 -m venv /srv/venv && /srv/venv/bin/pip install --no-cache-dir '/srv/source[otel,temporal]'
ENV PATH=/srv/venv/bin:$PATH

# Put your own apps here, and install what they need.
COPY examples /srv/apps
COPY deploy/docker/apps.toml /srv/config/apps.toml
RUN python3 -m compileall -q /srv/apps && install -d -o 10001 -g 10001 /srv/state

USER 10001:10001
WORKDIR /srv/config
EXPOSE 8080 9464 50051
HEALTHCHECK CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:9464'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
# The front reaps orphans and handles SIGTERM, so it needs no init in front of it.
ENTRYPOINT ["supervisor"]
CMD ["serve"]
