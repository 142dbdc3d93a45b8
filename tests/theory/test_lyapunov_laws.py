import math

import pytest
import torch

from lfp_lightning.theory.lyapunov_laws import (
    gaussian_exponents,
    gaussian_standard_errors,
    relu_exponent,
    stability_threshold,
)

DRAWS = 40_000


def matrices(width, gain):
    return torch.randn(DRAWS, width, width, generator=torch.Generator().manual_seed(0)) * gain / math.sqrt(width)


@pytest.mark.parametrize("width", [1, 2, 5])
def test_the_law_is_the_mean_and_spread_of_one_qr_step(width):
    logs = torch.linalg.qr(-4 * matrices(width, 0.7).double()).R.diagonal(dim1=1, dim2=2).abs().log()
    errors = gaussian_standard_errors(width, DRAWS)
    assert ((logs.mean(0) - gaussian_exponents(width, 0.7, slope=-4)).abs() < 4 * errors).all()
    torch.testing.assert_close(logs.std(0) / DRAWS**0.5, errors, rtol=0.03, atol=0)


def test_a_vector_neither_grows_nor_shrinks_at_the_threshold():
    logs = (4 * matrices(3, stability_threshold(3, slope=4)))[:, 0].norm(dim=1).log()
    assert logs.mean().abs() < 4 * logs.std() / DRAWS**0.5


def test_relu_growth_given_survival():
    growth = matrices(4, 1.3)[:, 0].relu().norm(dim=1)
    logs = growth[growth > 0].log()
    assert logs.mean().item() == pytest.approx(relu_exponent(4, 1.3), abs=4 * logs.std().item() / len(logs) ** 0.5)
