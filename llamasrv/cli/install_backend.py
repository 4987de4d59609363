"""`llamasrv install-backend`: installs the build of llama.cpp that suits this machine."""

from __future__ import annotations

import argparse

from llamasrv._options import checked
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.install.installer import InstallOptions, install_backend


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes a prebuilt wheel if one runs here, and otherwise compiles."
    add_flags(parser, InstallOptions)


def run(arguments: argparse.Namespace) -> None:
    built_for = install_backend(checked(InstallOptions, given_options(arguments, InstallOptions)))
    print(f"Installed llama.cpp, built for {built_for}.")
