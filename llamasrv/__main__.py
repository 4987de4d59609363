import sys

from llamasrv.cli import main

sys.exit(main())
