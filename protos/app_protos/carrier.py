"""Decide whether ngh2 or grpcio carries a worker's link.

Importing this module imports neither, so a template can use it before it has checked its dependencies.
"""


def has_ngh2() -> bool:
    """Whether this interpreter has the release of ngh2 that we use. If not, the link needs grpcio."""
    try:
        import ngh2
    except ImportError:
        return False
    return ngh2.__version__.startswith("0.3.")
