"""`python -m uopc.cli` is the `uopc` command."""

import sys

from uopc.cli import main

sys.exit(main())
