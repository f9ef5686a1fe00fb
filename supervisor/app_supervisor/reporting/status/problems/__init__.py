"""The one judgement of an app's health, which `status`, the page, the metrics and the history all show."""
