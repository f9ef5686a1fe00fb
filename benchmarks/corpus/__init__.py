"""Hangs that real apps have, and cases that only look like one. The benchmark and the tests share them."""
