import pytest
import torch

from lfp_lightning.record import FORMAT_VERSION, Record, load_records, save_records
from lfp_lightning.testing.checks import first_difference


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
