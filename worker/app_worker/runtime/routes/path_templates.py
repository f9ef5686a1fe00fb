"""Turn a framework's regular expressions into the plain templates of `HttpRoute.path`.

A template may match a few paths that its expression would not. That is the price of never running an app's
regular expression in the front.
"""

import itertools
import re
from collections.abc import Iterator

_MAX_VARIANTS = 16
_CHOICES = re.compile(r"(?:\(\?:)?((?:[\w-]|\\[-.])+(?:\|(?:[\w-]|\\[-.])+)*)\)?")
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_QUANTIFIER = re.compile(r"(?:[?*+]|\{\d*,?\d*\})[?+]?|")
_GROUP = re.compile(r"\((?:\?P<(?P<name>\w+)>|(?P<extension>\?(?:[a-zA-Z-]*:|<?[=!]|[a-zA-Z#]+)))?")
_UUID = "123e4567-e89b-42d3-a456-426614174000"


def parameter(name: str, regex: str) -> str:
    """Return `{name}` or `{name:kind}`. The kind is found by trying `regex` on sample values."""

    def takes(*samples: str) -> bool:
        return any(re.fullmatch(regex, sample) for sample in samples)

    if choices := _CHOICES.fullmatch(regex):
        kind = ":" + choices[1].replace("\\", "")
    elif takes("a/b", "a/b/", "/a/b", "a/b.txt"):
        kind = ":path"
    elif takes(*("1" * count for count in range(1, 20))) and not re.search(
        r"[a-zA-Z.^]|\\[^d]", regex.replace(r"\d", "")
    ):
        kind = ":int"
    else:
        kind = ":uuid" if takes(_UUID) and not takes("a", "a-b", "a" * 20) else ""
    return f"{{{name}{kind}}}"


def from_regex(regex: str, is_endpoint: bool) -> list[str]:
    """Return one template for each way through the optional parts and alternatives of `regex`."""
    found = _alternatives(regex)
    if is_endpoint and not regex.endswith(("$", r"\Z")):  # unanchored, so any suffix matches
        found += [f"{text}{{path:path}}" for text in found if not text.endswith(":path}")]
    return found


def _alternatives(regex: str) -> list[str]:
    branches: list[list[list[str]]] = [[]]
    for atom, quantifier in _atoms(regex):
        if atom == "|":
            branches.append([])
        else:
            branches[-1].append(_variants(atom, quantifier))
    ways = ("".join(way) for branch in branches for way in itertools.product(*branch))
    return list(dict.fromkeys(itertools.islice(ways, _MAX_VARIANTS)))


def _atoms(regex: str) -> Iterator[tuple[str, str]]:
    """Each character, class or whole group, with its quantifier."""
    start = at = depth = 0
    while token := _TOKEN.match(regex, at):
        depth += (token[0] == "(") - (token[0] == ")")
        at = token.end()
        if depth == 0 and (quantifier := _QUANTIFIER.match(regex, at)):
            yield regex[start:at], quantifier[0]
            start = at = quantifier.end()


def _variants(atom: str, quantifier: str) -> list[str]:
    optional = [""] if quantifier.startswith(("?", "*", "{0", "{,")) else []
    repeats = quantifier not in ("", "?")
    if atom in ("^", "$", r"\A", r"\Z", r"\b"):
        return [""]
    if group := _GROUP.match(atom):
        inside, extension = atom[group.end() : -1], group["extension"]
        if extension and not extension.endswith(":"):  # a look-around, a flag or a comment
            return [""]
        if not repeats and not group["name"] and (extension or "(?P<" in inside):
            return _alternatives(inside) + optional
        value = f"(?:{inside}){quantifier}" if repeats else inside
        return [parameter(group["name"] or "arg", value), *optional * (not repeats)]
    if not repeats and re.fullmatch(r"\\\W|[^\\\[]", atom):  # a bare dot is nearly always meant literally
        return [atom[-1], *optional]
    return [parameter("arg", atom + quantifier)]
