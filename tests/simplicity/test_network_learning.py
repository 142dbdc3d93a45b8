import pytest
import torch
from scipy import stats

from lfp_lightning.simplicity import NetworkPrior, SearchExhausted, fit_by_descent, fit_by_markov_chain, fit_networks

# One linear layer on unit vectors: each output is its own standard normal weight, so everything is known exactly.
LINEAR, AXES = NetworkPrior([4, 1], gain=2.0), torch.eye(4)


def chance_within(y, tolerance):
    return (stats.norm.cdf(y + tolerance) - stats.norm.cdf(y - tolerance)).prod()


def test_a_network_is_the_stated_formula():
    prior = NetworkPrior([2, 3, 3, 1], activation="tanh", gain=[1, 2, 3], bias_std=[0.5, 0, 0], linear_layers=1)
    networks, x = prior.sample(4), torch.tensor([[1.0, -2.0]])
    first, bias, second, third = networks.parameters[2].split([6, 3, 9, 3])
    hidden = torch.tanh(2 / 3**0.5 * (x @ first.view(2, 3) / 2**0.5 + 0.5 * bias) @ second.view(3, 3))
    torch.testing.assert_close(networks[2](x)[0, :, 0], 3 / 3**0.5 * hidden @ third)


def test_rejection_sampling_gives_the_truncated_normal_at_its_exact_rate():
    y = torch.tensor([1.0, -0.5])
    fits = fit_networks(LINEAR, AXES[:2], y, 0.5, count=2000)
    outputs = fits.candidates(AXES)[..., 0]
    assert fits.acceptance_rate == pytest.approx(chance_within(y.numpy(), 0.5), rel=4 / 2000**0.5)
    assert stats.kstest(outputs[:, 0], stats.truncnorm(0.5, 1.5).cdf).pvalue > 1e-3
    assert stats.kstest(outputs[:, 3], "norm").pvalue > 1e-3


def test_the_markov_chain_reaches_fits_too_rare_to_draw():
    y = torch.tensor([4.0, -4.0, 4.0])
    chains = fit_by_markov_chain(LINEAR, AXES[:3], y, 0.5, count=2000, steps=600)
    outputs = chains.candidates(AXES)[..., 0]
    assert chains.fit_probability == pytest.approx(chance_within(y.numpy(), 0.5), rel=0.6)  # about 10⁻¹¹
    assert stats.kstest(outputs[:, 0], stats.truncnorm(3.5, 4.5).cdf).pvalue > 1e-3
    assert stats.kstest(outputs[:, 3], "norm").pvalue > 1e-3


def test_the_markov_chain_agrees_with_rejection_on_a_deep_network():
    prior, y = NetworkPrior([4] * 4 + [1], activation="hardtanh", activate_output=True), torch.tensor([0.5, -0.5])
    query = torch.tensor([[0.8, 0, 0.6, 0]])
    drawn = fit_networks(prior, AXES[:2], y, 0.2, count=1000).candidates(query).flatten()
    moved = fit_by_markov_chain(prior, AXES[:2], y, 0.2, count=1000, steps=300).candidates(query).flatten()
    assert stats.ks_2samp(drawn, moved).pvalue > 1e-3


@pytest.mark.parametrize("fit", [fit_networks, fit_by_markov_chain])
def test_an_impossible_fit_ends_at_the_cap(fit):
    prior = NetworkPrior([4, 1], activation="hardtanh", activate_output=True)
    with pytest.raises(SearchExhausted, match="acceptance rate") as raised:
        fit(prior, AXES[:1], torch.tensor([2.0]), 0.1, count=20, max_attempts=2000)
    assert 0 <= raised.value.found.acceptance_rate <= 1


@pytest.mark.parametrize("batch_size", [None, 1])
def test_descent_fits_the_sample_and_leaves_other_directions_alone(batch_size):
    start, y = LINEAR.sample(50), torch.tensor([1.0, -0.5])
    trained = fit_by_descent(start, AXES[:2], y, 1e-3, lr=0.5, batch_size=batch_size)
    torch.testing.assert_close(trained(AXES[:2])[..., 0], y.expand(50, 2), rtol=0, atol=1.001e-3)
    assert torch.equal(trained(AXES[2:]), start(AXES[2:]))
    assert len(fit_by_descent(start, AXES[:2], y + 10, 1e-3, lr=0.5, max_steps=2)) == 0


@pytest.mark.parametrize(
    ("y", "tolerance", "message"),
    [([1.0], 0.1, "shape"), ([1.0, 2.0], 0.0, "probability zero"), ([1.0, float("nan")], 0.1, "NaN")],
)
def test_bad_samples_are_explained(y, tolerance, message):
    with pytest.raises(ValueError, match=message):
        fit_networks(LINEAR, AXES[:2], torch.tensor(y), tolerance)
