"""Templates: the fork servers that workers start from."""
