"""The listening sockets, which outlive a front: how they are bound, inherited and given up."""
