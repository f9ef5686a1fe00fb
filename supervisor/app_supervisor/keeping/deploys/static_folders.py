"""Where an app's static files are, while its releases come and go."""

from app_supervisor.keeping.plan.app_state import AppState


def static_folders(app: AppState) -> dict[str, list[str]]:
    """For each prefix in force, the folders to look in: the release's own, and then a canary's."""
    folders: dict[str, list[str]] = {prefix: [] for prefix in app.release.settings.static}
    for release in (app.release, app.canary.release) if app.canary else (app.release,):
        for prefix, path in release.settings.static.items():
            found = release.code.location.resolve(path) if release.code else path
            if prefix in folders and found not in folders[prefix]:
                folders[prefix].append(found)
    return folders
