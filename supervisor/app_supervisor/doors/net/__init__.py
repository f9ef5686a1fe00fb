"""Sockets and protocols, with no notion of an app. Libraries do the parsing; what is here is policy."""
