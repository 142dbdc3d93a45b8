"""How long a user waits before anything happens."""

import subprocess
import sys
from functools import partial

from scripts.bench.cost.harness import Comparison, alternate, benchmark


def _python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


@benchmark
def command_and_import(device: str) -> list[Comparison]:
    lightning = partial(_python, "-c", "import pytorch_lightning")
    ours = {"`lfp --help`": ("-m", "lfp_lightning", "--help"), "`import lfp_lightning`": ("-c", "import lfp_lightning")}
    return [
        Comparison(
            f"{work}, in a new process",
            "importing pytorch_lightning",
            *alternate(partial(_python, *arguments), lightning, rounds=3),
            at_most=0.1,
        )
        for work, arguments in ours.items()
    ]
