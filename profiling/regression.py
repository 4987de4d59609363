"""The regression gate for CI. It takes the flags of `llamasrv profile compare`, and exits as that does.

python profiling/regression.py --model MODEL --against-rev main
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from llamasrv import cli

UNDECIDED = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--allow-undecided", action="store_true", help="Exit with 0 if noise leaves it open.")
    parser.add_argument("--out", type=Path, default=Path("out/regression"), help="Default: %(default)s.")
    arguments, rest = parser.parse_known_args()
    status = cli.main(["profile", "compare", "--out", str(arguments.out), *rest])
    if status in (0, 1, UNDECIDED) and (page := os.environ.get("GITHUB_STEP_SUMMARY")):
        with Path(page).open("ab") as file:
            file.write((arguments.out / "compare.md").read_bytes())
    return 0 if status == UNDECIDED and arguments.allow_undecided else status


if __name__ == "__main__":
    sys.exit(main())
