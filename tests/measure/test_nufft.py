import math
import sys

import pytest
import torch

from lfp_lightning.measure import Bands
from lfp_lightning.measure.spectra import nufft
from lfp_lightning.measure.spectra.fourier import EvenFourierSum


@pytest.fixture
def on_a_mac(monkeypatch):
    def switch():
        monkeypatch.setattr(nufft, "sys", type("sys", (), {"platform": "darwin"}))
        monkeypatch.setitem(sys.modules, "finufft", None)  # so that importing it fails

    return switch


@pytest.mark.parametrize("mac", [False, True])
@pytest.mark.parametrize("shape", [(9,), (5, 7), (3, 5, 7)])
def test_both_directions_equal_the_dense_sums(shape, mac, on_a_mac, monkeypatch):
    if mac:
        on_a_mac()
    monkeypatch.setattr(nufft, "_MOST_VALUES", 200)
    torch.manual_seed(0)
    angles, values = 2 * math.pi * torch.rand(len(shape), 50).double(), torch.randn(2, 50).double()
    sides = [torch.tensor([*range(count // 2 + 1), *range(-(count // 2), 0)]).double() for count in shape]
    waves = torch.exp(1j * torch.cartesian_prod(*sides).view(-1, len(shape)) @ angles.cdouble())
    modes = nufft.points_to_modes(angles, values, shape)
    torch.testing.assert_close(modes.flatten(1), values.cdouble() @ waves.conj().T, rtol=0, atol=1e-6)
    torch.testing.assert_close(nufft.modes_to_points(angles, modes), modes.flatten(1) @ waves, rtol=0, atol=1e-5)


def test_a_mac_measures_the_same_spectra_without_finufft(on_a_mac):
    torch.manual_seed(0)
    x = torch.rand(5000, 2, dtype=torch.float64)
    target, residual = (6 * x).sin().sum(1, keepdim=True), (20 * x[:, :1]).sin() / 10

    def measure():
        return Bands(x, target).errors(residual), EvenFourierSum(x[:, 0], 1.0, 1000)(target)

    expected = measure()
    on_a_mac()
    torch.testing.assert_close(measure(), expected, rtol=1e-5, atol=1e-7, equal_nan=True)
