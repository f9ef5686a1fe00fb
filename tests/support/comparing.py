"""Make the replies of two servers comparable."""

import re

# What an app makes anew for each reply.
FRESH = [
    rb'(?<=name="csrfmiddlewaretoken" value=")\w+',
    rb'(?<="CSRF_TOKEN": ")\w+',
    rb"(?<=csrftoken=)[\w.-]+",
    rb"(?<=sessionid=)\w+",
    rb'(?<=session=)[\w=+/"-]+',
    rb"(?<=radicale.org/ns/sync/)\w+",
    rb"(?<=messages=)[\w.:-]+",
    rb'(?<="sid":")[\w-]+',
    rb"\w{3}, \d\d \w{3} \d{4} [\d:]+ GMT",
    rb'(?<="query_ms": )[\d.e-]+',
    rb"(?<=Queries took )[\d.]+",
    rb"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d(\.\d+)?",
]


def steady(view):
    """A reply's status, and its headers and body without what is new each time."""
    status, headers, body = view
    text = repr(headers).encode() + body
    if b"query_ms" in body or b"Queries took" in body:  # a time that varies, in its length too
        text = re.sub(rb"(?<='content-length', ')\d+", b"*", text)
    return status, re.sub(b"|".join(FRESH), b"*", text)
