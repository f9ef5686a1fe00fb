"""Which library carries a worker's link. This imports neither, so a template may ask it first of all."""


def has_ngh2() -> bool:
    """Whether this interpreter has the release of ngh2 that we use. If not, the link needs grpcio."""
    try:
        import ngh2
    except ImportError:
        return False
    return ngh2.__version__.startswith("0.3.")
