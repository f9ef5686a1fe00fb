"""The `app` setting: `module:attribute`, or gunicorn's form for a factory, `module:function('argument')`."""

import ast
import re
from typing import Any, NamedTuple

_TARGET = re.compile(r"(\w[\w-]*(?:\.\w[\w-]*)*):(\w+(?:\.\w+)*)\s*(\(.*\))?", re.DOTALL)


class AppTarget(NamedTuple):
    module: str
    attribute: str
    arguments: tuple[list[Any], dict[str, Any]] | None  # None unless the attribute is to be called


def parse(text: str) -> AppTarget:
    """Raises ValueError. It runs none of `text`, and quotes no argument, since one may be a secret."""
    match = _TARGET.fullmatch(text)
    if not match or match[1].endswith(".py"):
        shown = text.partition("(")[0]
        raise ValueError(
            f'{shown!r} is not "module:attribute", such as "geocoder:app" for `app` in geocoder.py'
        )
    return AppTarget(match[1], match[2], _arguments(match[3]) if match[3] else None)


def _arguments(in_brackets: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        match ast.parse(f"f{in_brackets}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=args, keywords=keywords):
                named = {one.arg: ast.literal_eval(one.value) for one in keywords if one.arg}
                if len(named) == len(keywords):
                    return [ast.literal_eval(one) for one in args], named
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise ValueError("a factory's arguments must be literals, as in \"shop:create_app('live', debug=False)\"")
