"""What `app` may name."""

import pytest

from app_protos.formats.app_target import parse

SOURCE = """
def create(*arguments, **named):
    def app(environ, start_response):
        start_response("200 OK", [])
        return [repr([arguments, named]).encode()]
    return app

def for_aiohttp():
    from aiohttp import web
    return web.Application()

async def for_aiohttp_later():
    return for_aiohttp()

def for_tornado():
    import tornado.web
    return tornado.web.Application()
"""


def test_a_factorys_arguments_are_literals():
    assert parse("a.b:c.d") == ("a.b", "c.d", None)
    assert parse("a:b()") == ("a", "b", ([], {}))
    assert parse("a:b('x.py:(', -1, key=[None])") == ("a", "b", (["x.py:(", -1], {"key": [None]}))


@pytest.mark.parametrize(
    "arguments",
    ["(name)", "(f())", "(1)(2)", "(1), (2)", "(*[1])", "(**{})", "(a=1, a=2)", "({[]: 1})", "(1 1)", "(\0)"],
)
def test_anything_else_is_refused(arguments):
    with pytest.raises(ValueError, match="must be literals"):
        parse(f"shop:create{arguments}")


def test_a_factory_is_called_and_other_servers_apps_are_named(serve, tmp_path):
    (tmp_path / "made.py").write_text(SOURCE)
    (tmp_path / "made_later.py").write_text("import aiohttp.web\nfrom made import *")
    targets = {
        "one": "made:create('live', port=1)",
        "aiohttp": "made:for_aiohttp()",
        "later": "made_later:for_aiohttp_later",
        "tornado": "made:for_tornado()",
    }
    s = serve("".join(f'[apps.{name}]\napp = "{to}"\n' for name, to in targets.items()), directory=tmp_path)
    assert s.http.get("/one/").text == "[('live',), {'port': 1}]"
    for name, what in (("aiohttp", "an aiohttp"), ("later", "an aiohttp"), ("tornado", "a Tornado")):
        assert f"is {what} app" in s.app(name)["start_error"]
