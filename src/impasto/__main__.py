"""`python -m impasto`, which is the same as the `impasto` command."""

import sys

from impasto.cli.main import main

sys.exit(main())
