from pathlib import Path

import pytest
import torch

from lfp_lightning.callbacks import FrequencySpectrum, LFPPrediction, LyapunovExponents
from lfp_lightning.record import FORMAT_VERSION, Record, load_records, save_records
from lfp_lightning.testing.checks import first_difference
from tests.callbacks.harness import fit, steps_of


def test_round_trip_of_readings_that_differ_in_keys_and_shapes():
    history = [
        {"step": 0, "same": torch.ones(2), "grows": torch.ones(1), "text": "a"},
        {"step": 5, "same": torch.zeros(2), "grows": torch.ones(3), "late": [1.5]},
    ]
    save_records([Record("mine", "plugin", history, {"notes": ["n"]}, [{"step": 3}], b"\x89PNG")], "readings.pt")
    (record,) = load_records("readings.pt")
    assert first_difference(record.history, history, tolerance=0) is None
    assert (record.name, record.context, record.failures) == ("mine", {"notes": ["n"]}, [{"step": 3}])
    assert record.figure_png == b"\x89PNG"


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade"):
        Record.from_state(Record("mine").to_state() | {"lfp_lightning_format": FORMAT_VERSION + 1})


def test_a_stored_checkpoint_of_format_1_resumes():
    """The file is one epoch of the harness's run. It stands for users' checkpoints, so it is never regenerated."""
    diagnostics = [make(strict=True) for make in (FrequencySpectrum, LFPPrediction, LyapunovExponents)]
    fit(diagnostics, ckpt_path=Path(__file__).parent / "stored" / "format-1.ckpt")
    assert [steps_of(diagnostic) for diagnostic in diagnostics] == [[0, 3, 6]] * 3
    assert diagnostics[1].history[2]["gap"] > diagnostics[1].history[1]["gap"] > 0
