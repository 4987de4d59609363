"""The HTTP server. Its public surface is its routes and flags: run `python -m llamasrv.server`."""
