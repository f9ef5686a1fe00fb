"""Two features that patch the import system.

- Pinning: a new worker runs the code of its deploy, whatever is on disk now. Start at `pinning.py`.
- Sharing: a template imports frameworks once for many apps. Start at `sharing.py`.
"""
