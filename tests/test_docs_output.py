"""What the manual shows as a command's output is what the command prints."""

import re
import shlex
from pathlib import Path

from lfp_lightning.cli import main

DOCS = Path(__file__).parents[1] / "docs"


def test_the_forecast_page_shows_what_its_command_prints(capsys):
    page = (DOCS / "forecast.md").read_text(encoding="utf-8")
    ((command, shown),) = re.findall(r"^```console\n\$ lfp (.*?)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert main(shlex.split(command)) == 0
    assert capsys.readouterr().out.partition("\nWrote ")[0] == shown
