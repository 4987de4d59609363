"""Support for the wrappers in `native`: loading the library, its logs, handles, threads, memory and state files."""
