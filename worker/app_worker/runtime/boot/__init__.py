"""From a new interpreter to a template, and from its fork to a serving worker."""
