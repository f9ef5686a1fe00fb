"""Keep passwords out of logs and error messages."""

import re

# A password may hold characters that it should have escaped, such as "/" and "@". Yet a URL that has no
# password may be followed closely by an e-mail address, as in a line of JSON, and that must stay whole.
_URL_PASSWORD = re.compile(
    r"""
    ( :// [^\s:/?\#"',;|\\\[]{0,256}+ : )        # the user
    (?! [0-9]{1,5} [/?\#"',;|\\)\]}>&] )         # or a host, if a port follows
    (?: [^\s@"] | "(?![,:\]}]) ){1,1024}+ @      # the password, short of the end of a JSON string
    (?: [^\s/?@"',;|]{0,256}+ @ ){0,8}           # more of it, if it holds an @
    """,
    re.VERBOSE,
)


def mask(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text) if "://" in text else text
