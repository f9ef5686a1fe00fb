"""How the front and a worker exchange calls: the link, and the memory that they share."""
