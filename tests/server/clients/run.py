"""Runs one client program against the server, and fails if it tries to reach anything else.

Usage: run.py PROGRAM URL [ARGUMENT ...]
"""

import runpy
import sys
from urllib.parse import urlsplit

server = urlsplit(sys.argv[2])
blocked = []


def allow_only_the_server(event, arguments):
    if event == "socket.connect":
        target = arguments[1][:2]
    elif event == "socket.getaddrinfo":
        target = arguments[:2]
    else:
        return
    if target not in ((server.hostname, server.port), (server.hostname.encode(), server.port)):
        blocked.append(target)
        raise PermissionError(f"A client tried to reach {target}.")


sys.addaudithook(allow_only_the_server)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
# Libraries swallow the errors of their telemetry.
assert not blocked, blocked
