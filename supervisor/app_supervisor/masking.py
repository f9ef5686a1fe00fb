"""Keep passwords out of logs and error messages."""

import re

_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)[^\s/]{1,1024}@")


def mask(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text) if "://" in text else text
