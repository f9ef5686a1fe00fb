"""The parent: the process that `serve` started. It runs the front, and outlives each one.

It reads no settings and serves nothing. It holds the descriptors that a front asks it to keep, such as
listening sockets, and gives them to the next front. To stay small it imports little, not even `typing`.
"""
