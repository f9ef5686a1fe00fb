"""Hangs that real apps have, and healthy apps that look hung. The benchmark and the tests share them."""
