"""What the front and workers share: the `.proto` files, their generated code, and other formats."""

from app_protos.process import lent

# Here rather than as a worker starts, since an app's child processes may import `app_worker` too.
if lent.FOLDER.is_dir():
    lent.import_messages()
