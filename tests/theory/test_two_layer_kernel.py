import itertools
import math

import pytest
import scipy.special
import torch

from lfp_lightning.models import TwoLayerNet
from lfp_lightning.theory.relu_average import Moments, uniform_bias_block
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel
from tests.theory.points import ball, relative_error


def jacobian_gram(net, x):
    rows = [
        torch.cat([g.flatten() for g in torch.autograd.grad(net(p[None])[0, 0], list(net.parameters()))]) for p in x
    ]
    jacobian = torch.stack(rows).double()
    return jacobian @ jacobian.T


def centred(gram):
    """Without the constant part, which is large and would hide any other error."""
    return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()


@pytest.mark.parametrize("d", [1, 2, 5, 10])
@pytest.mark.parametrize(
    ("activation", "biases", "magnitudes"),
    list(itertools.product(["relu", "tanh", "sigmoid"], ["uniform", "gaussian"], ["fixed", "gaussian"])),
)
def test_matches_the_jacobian_gram_matrix_of_a_wide_network(d, activation, biases, magnitudes):
    torch.manual_seed(0)
    law = {"activation": activation, "biases": biases, "magnitudes": magnitudes}
    net = TwoLayerNet(d, 2**15, 0.8, 1.5, 1.2, antisymmetric=False, **law)
    x = ball(6, d)
    kernel, gram = net.lfp_kernel()(x), jacobian_gram(net, x.float())
    assert relative_error(kernel, gram) < 0.01
    assert relative_error(centred(kernel), centred(gram)) < 0.02


@pytest.mark.parametrize("biases", ["uniform", "gaussian"])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_without_rotation_it_is_the_kernel_of_neurons_that_cannot_turn(activation, biases):
    torch.manual_seed(0)
    net = TwoLayerNet(3, 2**15, 1.0, 1.0, 1.5, activation=activation, biases=biases, antisymmetric=False)
    x, rows = ball(6, 3), []
    for point in x.float():
        a, w, c = torch.autograd.grad(net(point[None])[0, 0], [net.a, net.w, net.c])
        rows.append(torch.cat([a[:, 0], (w * net.w).sum(1), c]).detach().double())
    gram = centred(torch.stack(rows) @ torch.stack(rows).T)
    assert relative_error(centred(net.lfp_kernel(rotation=False)(x)), gram) < 0.01
    assert relative_error(centred(net.lfp_kernel()(x)), gram) > 0.1


@pytest.mark.parametrize(
    ("x", "x2", "expected"),
    [
        ([0.3], [-0.5], [0.602333333333, 0.4, 0.0]),
        ([0.3, -0.2], [-0.5, 0.6], [0.611971165385, 0.409968368384, -0.059547205874]),
        ([0.3, -0.2, 0.1, 0.4, 0], [-0.5, 0.6, 0.2, -0.1, 0.3], [0.643086053879, 0.440154006243, -0.105291972958]),
    ],
)
def test_the_three_terms_have_their_tabulated_values(x, x2, expected):
    x, x2 = torch.tensor([x], dtype=torch.float64), torch.tensor([x2], dtype=torch.float64)
    terms = [uniform_bias_block(x, x2, Moments(*unit), 2.0).item() for unit in torch.eye(3).tolist()]
    assert terms == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("biases", ["uniform", "gaussian"])
@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_the_quadrature_in_the_plane_matches_a_fine_grid_of_neurons(activation, biases):
    a, r, spread, x = 0.7, 3.0, 1.5, ball(4, 2)
    angle = torch.arange(96, dtype=torch.float64) * (2 * math.pi / 96)
    u = torch.stack([angle.cos(), angle.sin()], dim=1)
    c, weight = map(torch.tensor, scipy.special.roots_legendre(400))
    if biases == "gaussian":
        c, weight = 7 * c, weight * torch.exp(-((7 * c) ** 2) / 2)
    c = spread * c
    z = (r * ((x @ u.T)[..., None] + c)).requires_grad_()
    value = getattr(torch, activation)(z)
    slope = a * torch.autograd.grad(value.sum(), z)[0]
    by_w = [slope * (x[:, i, None, None] + u[:, i, None] * c) for i in range(2)]
    jacobian = (torch.stack([value.detach(), r * slope, *by_w], 1) * (weight / weight.sum() / 96).sqrt()).flatten(1)
    kernel = TwoLayerKernel(a, r, spread, activation=activation, biases=biases)
    assert relative_error(kernel(x), jacobian @ jacobian.T) < 1e-7


@pytest.mark.parametrize("d", [1, 2, 3, 10])
def test_wide_gaussian_biases_act_as_uniform_ones_of_the_same_density(d):
    x, std = ball(16, d), 100.0
    gaussian = TwoLayerKernel(1.0, 100.0, std, biases="gaussian")
    uniform = TwoLayerKernel(1.0, 100.0, std * math.sqrt(math.pi / 2))
    # A bias's own spread enters through the constant and the linear terms, which the projection takes out.
    basis = torch.linalg.svd(torch.cat([torch.ones(16, 1), x], 1))[0][:, d + 1 :]
    assert relative_error(basis.T @ gaussian(x) @ basis, basis.T @ uniform(x) @ basis) < 1e-4


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize("d", [1, 2])
def test_gamma_is_the_rate_at_which_the_kernel_damps_a_wave(activation, d):
    """uᵀKu = ∫ γ |û|² dξ / (2π)^d for any u that is blind to polynomials."""
    kernel = TwoLayerKernel(0.7, 1.3, 15.0, activation=activation, rotation=False)
    x = ball(7, d, seed=1, radius=1.5)
    u = torch.linalg.svd(torch.cat([torch.ones(7, 1), x], 1))[0][:, -1]
    xi = (torch.arange(40_000, dtype=torch.float64) + 0.5) * 0.05
    phase = xi[:, None] * torch.pdist(x)
    wave = phase.cos() if d == 1 else torch.tensor(scipy.special.j0(phase.numpy()))
    first, second = torch.triu_indices(7, 7, 1)
    power = u.square().sum() + 2 * wave @ (u[first] * u[second])
    measure = 1 / math.pi if d == 1 else xi / (2 * math.pi)
    integral = (kernel.gamma(xi, d) * power * measure).sum() * 0.05
    assert integral.item() == pytest.approx((u @ kernel(x) @ u).item(), rel=3e-3)


@pytest.mark.parametrize("law", [{}, {"biases": "gaussian"}, {"activation": "tanh"}])
@pytest.mark.parametrize("d", [1, 2, 5])
def test_is_positive_and_continuous_at_the_origin_and_at_duplicates(law, d):
    x = ball(10, d)
    gram = TwoLayerKernel(1.0, 1.0, 2.0, **law)(torch.cat([x, x[:1], x[:1] + 1e-13, torch.zeros(1, d)]))
    assert torch.linalg.eigvalsh(gram)[0] > -1e-9
    torch.testing.assert_close(gram, gram.T, rtol=0, atol=1e-9)
    torch.testing.assert_close(gram[11], gram[0], rtol=0, atol=1e-9)


@pytest.mark.parametrize("law", [{"activation": "tanh"}, {"biases": "gaussian"}])
def test_refuses_at_once_a_quadrature_that_would_take_hours(law):
    x = ball(100_000, 3)
    with pytest.raises(ValueError, match="fewer points"):
        (2 * TwoLayerKernel(10.0, 10.0, 4.0, **law)).product(x, x)


def test_refuses_inputs_beyond_the_biases():
    with pytest.raises(ValueError, match=r"bias_range is 2 and the inputs reach 1000"):
        TwoLayerKernel(1.0, 1.0, 2.0)(torch.tensor([0.0, 1000.0]))


@pytest.mark.parametrize("wrong", [{"a_scale": 0}, {"bias_range": math.nan}, {"activation": "gelu"}, {"biases": "no"}])
def test_names_a_wrong_argument(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        TwoLayerKernel(**{"a_scale": 1, "w_scale": 1, "bias_range": 1} | wrong)
