import math
import weakref
from itertools import pairwise

import pytest
import torch
from torch import nn

from lfp_lightning.measure.jacobians.chain import Dense
from lfp_lightning.measure.jacobians.lyapunov import lyapunov_exponents, random_block
from lfp_lightning.theory.lyapunov_laws import gaussian_exponents, gaussian_standard_errors, relu_exponent
from tests.measure.lyapunov_references import dense_jacobian, dense_log_singular_values, gaussian_layers, inputs

METHODS = ["qr", "finite_depth"]


def hidden(layers):
    """The same layers as plain functions, which take the general path."""
    return [lambda state, layer=layer: layer(state) for layer in layers]


@pytest.mark.parametrize("wrap", [list, hidden])
@pytest.mark.parametrize(
    ("widths", "k"),
    [([6] * 7, 6), ([5, 9, 7, 12], 3), ([40, 30, 4], 4), ([48] * 5, 1), ([48] * 5, 3), ([3, 50, 50], 1)],
)
def test_finite_depth_matches_the_dense_jacobian(widths, k, wrap):
    layers, x = gaussian_layers(widths, gain=1.3, bias_std=0.2), inputs(3, widths[0])
    spectrum = lyapunov_exponents(wrap(layers), x, k=k)
    expected = dense_log_singular_values(nn.Sequential(*layers), x)[:, :k] / len(layers)
    assert spectrum.method == "finite_depth" and spectrum.converged.all()
    torch.testing.assert_close(spectrum.per_input, expected, rtol=0, atol=2e-5 if k == 1 else 1e-6)
    torch.testing.assert_close(spectrum.per_input_growth.mean(1), expected[:, 0], rtol=0, atol=2e-5)
    torch.testing.assert_close(spectrum.standard_error, expected.std(0) / 3**0.5, rtol=0, atol=2e-5)


@pytest.mark.parametrize("wrap", [list, hidden])
@pytest.mark.parametrize("k", [1, 3, 7])
def test_qr_matches_a_plain_loop(wrap, k):
    layers, x = [layer.double() for layer in gaussian_layers([7] * 31, gain=2.0, bias_std=0.2)], inputs(2, 7).double()
    measured = lyapunov_exponents(wrap(layers), x, k=k, method="qr").per_input
    for row, start, exponents in zip(x, random_block(range(2), 0, x.device, k, 7), measured, strict=True):
        q, total = torch.linalg.qr(start.T).Q, 0
        for layer in layers:
            q, r = torch.linalg.qr(dense_jacobian(layer, row) @ q)
            total, row = total + r.diagonal().abs().log(), layer(row).detach()
        torch.testing.assert_close(exponents, total / 30, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("size", "k"), [(6, 6), (40, 4)])
def test_singular_values_further_apart_than_float64_reaches(size, k):
    rates = torch.tensor([3.0, 2.999, -2.0, -2.001] + [-6.0] * (size - 4), dtype=torch.float64)
    bases = torch.linalg.qr(inputs(100, size, size).double()).Q
    matrices = [after @ rates.exp().diag() @ before.T for before, after in pairwise(bases)]
    layers = [lambda state, matrix=matrix: state @ matrix.T for matrix in matrices]
    spectrum = lyapunov_exponents(layers, torch.zeros(1, size, dtype=torch.float64), k=k)
    torch.testing.assert_close(spectrum.exponents, rates[:k], rtol=0, atol=1e-6)


@pytest.mark.parametrize("k", [1, 4])
def test_depth_ten_thousand_in_float32_follows_the_exact_law(k):
    layers = [Dense(weight, None, torch.tanh) for weight in inputs(10_000, 4, 4) / 2]
    spectrum = lyapunov_exponents(layers, inputs(1, 4), k=k)
    assert spectrum.method == "qr"
    assert ((spectrum.exponents - gaussian_exponents(4)[:k]).abs() < 4 * gaussian_standard_errors(4, 10_000)[:k]).all()


@pytest.mark.parametrize("gain", [0.5, 6.0])
def test_a_relu_state_beyond_the_range_of_float32_is_neither_dead_nor_nan(gain):
    layers = gaussian_layers([24] * 401, gain=gain, activation=nn.ReLU)
    spectrum = lyapunov_exponents(layers, inputs(2, 24))
    assert spectrum.dead_fraction == 0
    assert spectrum.exponents.item() == pytest.approx(relu_exponent(24, gain), abs=0.045)


def test_a_state_that_underflows_and_returns_saturates_where_it_should():
    layers = [lambda h: h * 1e-10] * 6 + [lambda h: h * 1e10] * 6 + [torch.tanh]
    top = lyapunov_exponents(layers, torch.full((1, 1), 2.0)).exponents.item()
    assert top == pytest.approx(-2 * math.log(math.cosh(2)) / 13, abs=1e-5)


def test_qr_holds_no_more_states_at_ten_times_the_depth():
    def most_states_alive(depth):
        states, counts = [], []

        def layer(state):
            states.append(weakref.ref(output := state.sin()))
            counts.append(sum(reference() is not None for reference in states))
            return output

        lyapunov_exponents([layer] * depth, inputs(1, 3), k=2, method="qr")
        return max(counts)

    assert 1 < most_states_alive(400) <= most_states_alive(40) < 40


def test_a_saturated_tanh_is_not_dead():
    layer = gaussian_layers([1, 1])[0]
    layer[0].weight.data.fill_(1.0)
    top = lyapunov_exponents([layer], torch.full((1, 1), 15.0)).exponents.item()
    assert top == pytest.approx(-2 * math.log(math.cosh(15)), abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("blocks", [1, 2])
def test_exponents_beyond_the_fewest_active_units_are_minus_infinity(method, blocks):
    layers, x = gaussian_layers([12] * 41, gain=2**0.5, activation=nn.ReLU), inputs(6, 12)
    state, fewest = x, torch.full((6,), 12)
    for layer in layers:
        state = layer(state)
        fewest = fewest.minimum((state > 0).sum(1))
    # In blocks of two, the narrowest layer may lie inside a block, and only the tolerance can find it.
    grouped = layers if blocks == 1 else [nn.Sequential(*layers[i : i + 2]) for i in range(0, 40, 2)]
    per_input = lyapunov_exponents(grouped, x, k=None, method=method).per_input
    assert torch.equal(per_input.isfinite(), torch.arange(12) < fewest[:, None])
    assert not per_input.isnan().any()


@pytest.mark.parametrize("method", METHODS)
def test_dead_inputs_are_counted_and_left_out_of_the_mean(method):
    layers = [lambda h: 2 * h, torch.relu, lambda h: 2 * h]
    x = torch.tensor([[1.0], [-1.0], [3.0], [-2.0]])
    some, none = (lyapunov_exponents(layers, rows, method=method) for rows in (x, x[1::2]))
    assert some.dead_fraction == 0.5 and some.death_layer.tolist() == [-1, 1, -1, 1]
    assert some.exponents.item() == pytest.approx(2 * math.log(2) / 3)
    assert none.regime == "dead" and none.exponents.item() == -math.inf and none.standard_error.item() == 0
    assert none.layer_growth.tolist() == pytest.approx([math.log(2), -math.inf, -math.inf])


@pytest.mark.parametrize("method", METHODS)
def test_a_bottleneck_bounds_the_rank(method):
    exponents = lyapunov_exponents(gaussian_layers([6, 2, 6, 6]), inputs(3, 6), k=4, method=method).exponents
    assert exponents.isfinite().tolist() == [True, True, False, False]


@pytest.mark.parametrize(("factor", "regime"), [(0.9, "ordered"), (1.005, "critical"), (1.1, "chaotic")])
def test_regime_and_the_layer_that_expands(factor, regime):
    spectrum = lyapunov_exponents([lambda h: h / 5, lambda h: h * 5 * factor**2], inputs(4, 3))
    assert spectrum.regime == regime
    assert spectrum.layer_growth.exp().tolist() == pytest.approx([0.2, 5 * factor**2], rel=1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("k", [1, 3])
def test_parts_give_the_same_as_the_whole(method, k):
    model, x = nn.Sequential(*gaussian_layers([40] * 6, gain=1.5)).double(), inputs(5, 40).double()
    whole = lyapunov_exponents(model, x, k=k, method=method)
    parts = [lyapunov_exponents(model, x[a:b], k=k, method=method, offset=a) for a, b in [(0, 1), (1, 5)]]
    torch.testing.assert_close(torch.cat([part.per_input for part in parts]), whole.per_input)
    torch.testing.assert_close(torch.cat([part.per_input_growth for part in parts]), whole.per_input_growth)


@pytest.mark.parametrize("method", ["qr", "finite_depth"])
def test_a_weight_that_scales_its_own_products_is_measured_with_its_scale(method):
    class StoredHalved(torch.Tensor):
        """As a quantised weight does, it applies a scale that its entries do not show."""

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs or {})
            return 2 * result if func is nn.functional.linear else result

    layers = [Dense(torch.eye(3).as_subclass(StoredHalved), None, nn.Identity())] * 4
    assert lyapunov_exponents(layers, inputs(2, 3), method=method).exponents.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("part", ["", "0", "1"], ids=["block", "linear", "activation"])
def test_a_forward_replaced_on_the_instance_is_the_one_measured(part, method):
    layer = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh())
    layer[0].weight.data = torch.eye(3)
    patched = layer.get_submodule(part)
    patched.forward = lambda x, forward=patched.forward: 2 * forward(x)
    near_zero = torch.full((2, 3), 1e-6)  # where tanh has a slope of 1
    spectrum = lyapunov_exponents([layer] * 4, near_zero, method=method)
    assert spectrum.exponents.item() == pytest.approx(math.log(2))


def test_chunks_keep_their_rows():
    layers, x = gaussian_layers([64] * 3), inputs(33, 64)
    whole = lyapunov_exponents(nn.Sequential(*layers), x, k=64, method="qr").per_input
    torch.testing.assert_close(whole[32:], lyapunov_exponents(layers, x[32:], k=64, method="qr", offset=32).per_input)


def test_the_network_and_the_generator_are_left_alone_even_in_inference_mode():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 2))
    before, generator = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    with torch.inference_mode():
        measured = lyapunov_exponents(model, inputs(4, 3)).per_input
    assert model.training and torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    expected = dense_log_singular_values(model, inputs(4, 3))[:, :1] / 2
    torch.testing.assert_close(measured, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "x", "options", "message"),
    [
        ([torch.tanh], torch.ones(2, 3), {"k": 4}, "only 3 dimensions"),
        ([torch.tanh], torch.ones(2, 3), {"k": 0}, "positive integer"),
        ([torch.tanh], torch.ones(2, 3), {"method": "svd"}, "method must be"),
        ([torch.tanh], torch.ones(0, 3), {}, "at least one input"),
        ([torch.tanh], torch.full((2, 3), torch.nan), {}, "NaN"),
        ([], torch.ones(2, 3), {}, "no layers"),
        ([nn.Linear(4, 4)], torch.ones(2, 3), {}, "4 inputs was given 3"),
        ([nn.Conv1d(4, 4, 1)], torch.ones(2, 3, 5), {}, "Layer 0 cannot take"),
        ([lambda h: h - h.mean(0)], inputs(2, 3), {}, "other inputs"),
        ([lambda h: h.long().float()], torch.ones(1, 3), {}, "differentiably"),
    ],
)
def test_bad_input_is_explained(layers, x, options, message):
    with pytest.raises(ValueError, match=message):
        lyapunov_exponents(layers, x, **options)


def test_nan_weights_name_their_layer():
    layers = gaussian_layers([3] * 4)
    layers[1][0].weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="layer 1"):
        lyapunov_exponents(layers, inputs(2, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_agrees_with_the_cpu(method):
    model, x = nn.Sequential(*gaussian_layers([40] * 6)), inputs(3, 40)
    expected = lyapunov_exponents(model, x, k=3, method=method).per_input
    torch.testing.assert_close(lyapunov_exponents(model.cuda(), x.cuda(), k=3, method=method).per_input.cpu(), expected)


@pytest.mark.parametrize("seed", range(6))
def test_lanczos_finds_the_top_singular_value_of_wide_layers(seed):
    torch.manual_seed(seed)
    layers = [nn.Sequential(nn.Linear(80, 80), nn.Tanh()) for _ in range(1 + seed % 3)]
    x = torch.randn(5, 80)
    expected = dense_log_singular_values(nn.Sequential(*layers), x)[:, 0] / len(layers)
    spectrum = lyapunov_exponents(layers, x)
    torch.testing.assert_close(spectrum.per_input[:, 0].double(), expected, rtol=0, atol=1e-4)
    assert spectrum.converged.all()
