"""`llamasrv serve`."""

from __future__ import annotations

import argparse

from llamasrv.cli import legacy
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.native._options import checked
from llamasrv.server.run import serve
from llamasrv.server.settings import ServerOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag is also a variable: --n-ctx is LLAMASRV_N_CTX. A flag beats its variable."
    add_flags(parser, ServerOptions)
    legacy.configure(parser)


def run(arguments: argparse.Namespace) -> None:
    legacy.translate(arguments)
    serve(checked(ServerOptions, given_options(arguments, ServerOptions)))
