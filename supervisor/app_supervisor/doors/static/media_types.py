"""A file's Content-Type, from its name."""

import mimetypes
import os

from werkzeug.utils import get_content_type

# The web's own types, which Python's table or the host's may lack, or have in an outdated form.
_WEB = {
    ".avif": "image/avif",
    ".br": "application/octet-stream",
    ".gz": "application/gzip",
    ".js": "text/javascript",
    ".map": "application/json",
    ".md": "text/markdown",
    ".mjs": "text/javascript",
    ".otf": "font/otf",
    ".ttf": "font/ttf",
    ".wasm": "application/wasm",
    ".webmanifest": "application/manifest+json",
    ".webp": "image/webp",
    ".woff": "font/woff",
    ".woff2": "font/woff2",
}


def content_type(name: str) -> str:
    """Only the last extension counts, so that a client saves `backup.tar.gz` as it is."""
    extension = os.path.splitext(name)[1].lower()
    guess, encoding = mimetypes.guess_type(f"file{extension}", strict=False)
    found = _WEB.get(extension) or (None if encoding else guess) or "application/octet-stream"
    # XML and SVG name their own encoding, which a charset here would override.
    return get_content_type(found, "utf-8") if found.startswith("text/") and "xml" not in found else found
