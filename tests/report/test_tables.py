import math

import numpy as np
import torch

from lfp_lightning.record import Record
from lfp_lightning.report import table
from tests.report.records import STEPS, spectrum_record


def test_each_frequency_has_a_column():
    rows = table(spectrum_record())
    assert list(rows) == ["step", "epoch", "mean_error", "low_error", "high_error", "error_1", "error_5"]
    np.testing.assert_allclose(rows["error_5"], [math.exp(-step / 520) for step in STEPS])


def test_a_missing_key_is_an_empty_cell_and_a_long_array_is_left_out():
    history = [{"step": 0, "epoch": 0, "a": torch.tensor(2), "long": torch.ones(99)}, {"step": 1, "epoch": 0, "b": "x"}]
    assert table(Record("mine", history=history)).to_csv(index=False) == "step,epoch,a,b\n0,0,2.0,\n1,0,,x\n"


def test_no_readings_give_an_empty_table():
    rows = table(Record("mine"))
    assert (list(rows), len(rows)) == (["step", "epoch"], 0)
