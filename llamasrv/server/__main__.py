"""`python -m llamasrv.server` is `llamasrv serve`."""

import sys

from llamasrv.cli import main

sys.exit(main(["serve", *sys.argv[1:]]))
