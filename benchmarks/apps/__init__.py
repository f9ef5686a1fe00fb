"""The same work, as each kind of server wants it written."""
