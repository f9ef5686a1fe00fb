name: app-supervisor

services:
  supervisor:
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    environment:
      SUPERVISOR_TOKEN: ${SUPERVISOR_TOKEN:?choose a token for the doors}
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:9464:9464
      - 127.0.0.1:50051:50051
    volumes:
      - state:/srv/state
    read_only: true
    tmpfs:
      - /tmp
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Above drain_timeout.
    stop_grace_period: 45s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ../prometheus:/etc/prometheus:ro
    restart: unless-stopped

volumes:
  state:
