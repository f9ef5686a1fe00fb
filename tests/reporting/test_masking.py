"""Passwords in URLs are masked, and nothing else is."""

import pytest

from app_supervisor.text.masking import mask


@pytest.mark.parametrize(
    "password", ["pw", "1234", "a/b+c=", "p@ss@word", "12ab/c", "it's,#1?", 'a"b', "a:b"]
)
@pytest.mark.parametrize(
    "line",
    [
        "postgres://ann:PASSWORD@db:5432/shop",
        "redis://:PASSWORD@cache,ann@example.com",
        "smtp://ann@example.com:PASSWORD@mail",
        '{"dsn":"amqp://ann:PASSWORD@[::1]:5672","user":"ann@example.com"}',
    ],
)
def test_a_password_is_masked(line, password):
    assert mask(line.replace("PASSWORD", password)) == line.replace("PASSWORD", "***")


@pytest.mark.parametrize(
    "line",
    [
        '{"upstream":"http://db:5432","order":17,"user":"ann@example.com"}',
        '{"upstream":"http://db","user":"ann@example.com"}',
        r'{"message":"{\"upstream\":\"http://db:5432\",\"user\":\"ann@example.com\"}"}',
        "{'upstream':'http://db','user':'ann@example.com'}",
        "http://db:5432,17,ann@example.com",
        "http://db|mailto:ann@example.com",
        "GET http://shop:8000/users/ann@example.com",
        "GET http://shop:8000?user=ann@example.com",
        "GET http://[::1]:8000/@ann",
        "ssh://git@host:22/repo@v1",
    ],
)
def test_a_line_with_no_password_stays_whole(line):
    assert mask(line) == line
