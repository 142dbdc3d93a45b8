import io
import math
import random
from itertools import pairwise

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


def stored(record, **options):
    """The record after a real save and load, and the size of the file."""
    torch.save(record.to_state(**options), buffer := io.BytesIO())
    return Record.from_state(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)), buffer.tell()


@pytest.mark.parametrize("thin", [False, True])
def test_small_values_of_any_type_come_back_exactly(thin):
    rng = random.Random(0)
    values = [0.1, math.inf, 2**53 + 1, 2**70, True, 1, 1.0, "a", "", None, [1, "b"], {"c": 0.5}, torch.ones(2, 0)]
    values += [torch.tensor([1j]), torch.ones(3, dtype=torch.bfloat16)]
    history = [{key: rng.choice(values) for key in rng.sample("abcd", 3)} | {"step": step} for step in range(600)]
    found = stored(Record("mine", history=history), thin=thin)[0].history
    assert [repr(sorted(reading.items())) for reading in found] == [repr(sorted(one.items())) for one in history]


def long_history(length):
    return [{"step": step, "loss": 1 / (1 + step), "fit": torch.full((1000,), float(step))} for step in range(length)]


def test_a_checkpoint_keeps_every_scalar_and_thins_the_snapshots():
    history = long_history(5000)
    (whole, whole_size), (thinned, size) = (stored(Record("a", history=history), thin=thin) for thin in (False, True))
    assert all("fit" in reading for reading in whole.history)
    assert [reading["loss"] for reading in thinned.history] == [reading["loss"] for reading in history]
    kept = [reading["step"] for reading in thinned.history if "fit" in reading]
    assert all(thinned.history[step]["fit"].eq(step).all() for step in kept)
    assert (kept[:16], kept[-2:]) == (list(range(16)), [4998, 4999])
    assert max(later / earlier for earlier, later in pairwise(kept[15:])) <= 1.125
    assert size < whole_size / 40


def test_thinning_as_the_run_goes_or_across_resumes_equals_thinning_once():
    history, record = long_history(1500), Record("a")
    for end in (300, 301, 700, 1111, 1500):
        record.history.extend(history[len(record.history) : end])
        resumed = stored(record, thin=True)[0]
        if end == 700:
            record = resumed
            record.history.pop()
    once = stored(Record("a", history=history), thin=True)[0]
    assert first_difference(resumed.history, once.history, tolerance=0) is None


def test_a_history_that_was_cut_back_is_packed_afresh():
    record = Record("a", history=long_history(400))
    record.to_state(thin=True)
    record.history[300:] = [{"step": -1}] * 150
    assert [reading["step"] for reading in stored(record, thin=True)[0].history] == [*range(300), *[-1] * 150]
