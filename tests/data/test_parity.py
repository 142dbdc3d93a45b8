import itertools

import pytest

from lfp_lightning.data import ParityData


def test_the_splits_hold_every_corner_once_with_its_parity():
    data = ParityData(4, n_train=5)
    found = [
        (tuple(corner), label)
        for x, y in (data.points("train"), data.points("test"))
        for corner, (label,) in zip(x.tolist(), y.tolist(), strict=True)
    ]
    assert sorted(found) == [(corner, (-1) ** corner.count(-1)) for corner in itertools.product((-1, 1), repeat=4)]


@pytest.mark.parametrize(("bits", "message"), [(4, "only 16 corners"), (40, "at most 20")])
def test_impossible_sizes_are_refused(bits, message):
    with pytest.raises(ValueError, match=message):
        ParityData(bits)
