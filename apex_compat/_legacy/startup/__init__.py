"""The folder that `install` puts on PYTHONPATH, for child processes to find sitecustomize in."""
