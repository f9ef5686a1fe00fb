"""The Temporal door: an app with a `task_queue` offers its activities and its handlers to workflows."""
