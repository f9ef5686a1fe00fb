"""TemplateTree: the fork servers that workers start from."""
