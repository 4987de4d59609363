"""The high-level API. Its public names are exported by `llamasrv` itself."""
