"""``python -m lfp_lightning`` is the ``lfp`` command."""

import sys

from lfp_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main())
