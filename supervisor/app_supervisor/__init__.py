"""The front process, its command line, and the Python clients."""

TYPE_CHECKING = False  # the parent imports this package, and is smaller without `typing`
if TYPE_CHECKING:
    from app_supervisor.client import AsyncClient, CallError, Client

__all__ = ["AsyncClient", "CallError", "Client"]


def __getattr__(name: str) -> object:
    # Lazily: the front must set gRPC's variables before grpc is imported.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from app_supervisor import client

    return getattr(client, name)
