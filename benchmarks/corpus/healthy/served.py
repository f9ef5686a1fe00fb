"""The app of the case that `CASE` names. Run as a program, it serves a servicer on grpcio."""

import os
import pkgutil
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.corpus.healthy.case import note

case = pkgutil.resolve_name(os.environ["CASE"])()
app = case.build()
note("start")

if __name__ == "__main__":
    import grpc

    app(server := grpc.server(ThreadPoolExecutor(int(sys.argv[2]))))
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
elif case.server == "grpcio":
    from app_worker import App

    app = App(grpc=app)
