import random
import shutil
from pathlib import Path

import pytest

from lfp_lightning.cli import main
from lfp_lightning.report import load_run

STORED = Path(__file__).parents[1] / "stored" / "format-1-run"
CHECKPOINT = "checkpoints/last.ckpt"


def flip(content):
    """One bit in the first tensor, which torch.load would read without complaint."""
    at = (content.index(b"/data/0") + 80) // 64 * 64 + 1
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) * 9 // 10],
    "cut early": lambda content: content[:5000],
    "noise": lambda content: random.Random(0).randbytes(len(content)),
    "one bit": flip,
}


def damaged(*names, how="noise"):
    shutil.copytree(STORED, "run")
    for name in names:
        Path("run", name).write_bytes(DAMAGE[how](Path("run", name).read_bytes()))


@pytest.mark.parametrize("how", DAMAGE)
def test_damaged_readings_are_made_up_from_the_checkpoint(how):
    damaged("readings.pt", how=how)
    run = load_run("run")
    assert [[reading["step"] for reading in record.history] for record in run.records] == [[0, 1, 2]] * 3
    assert run.unfinished == "Damaged: readings.pt. These readings are those of last.ckpt."


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("command", ["report run", f"report run/{CHECKPOINT}", "fit --ckpt_path run"])
def test_a_damaged_archive_is_named(how, command, capsys):
    damaged("readings.pt", CHECKPOINT, how=how)
    assert main(command.split()) == 2
    assert f"run/{'readings.pt' if command == 'report run' else CHECKPOINT} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("metrics.csv", "report run"),
        ("summary.json", "report run"),
        ("metrics.csv", "fit --ckpt_path run"),
        ("config.yaml", "fit --ckpt_path run"),
    ],
)
def test_a_damaged_text_file_is_named(name, command, capsys):
    damaged(name)
    assert main(command.split()) == 2
    assert f"run/{name} is damaged" in capsys.readouterr().err
    assert not Path("runs").exists()
