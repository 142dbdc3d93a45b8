import pytest
import torch

from lfp_lightning.simplicity import NetworkPrior, Networks
from lfp_lightning.theory.gaussian_process import nngp_posterior, ntk_ensemble, wide_kernels

X = torch.tensor([[1.0, 0.5], [-1.0, 2.0], [0.0, 0.0], [0.3, -0.7]], dtype=torch.float64)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "linear"])
def test_kernels_agree_with_wide_networks_and_their_gradients(activation):
    prior = NetworkPrior([2, 128, 128, 1], activation=activation, gain=[1.5, 1.2, 1.0], bias_std=[0.5, 0.2, 0.1])
    parameters = prior.sample(150).parameters.requires_grad_()
    _, hidden, output = Networks(prior, parameters).states(X)
    gradients = torch.stack(
        [torch.autograd.grad(o.sum(), parameters, retain_graph=True)[0] for o in output.unbind(1)], 1
    )
    grams = [hidden @ hidden.mT / 128 + 0.1**2, gradients @ gradients.mT]
    for gram, kernel in zip(grams, prior.kernels(X), strict=True):
        assert ((gram.mean(0) - kernel).abs() < 4 * gram.std(0) / 150**0.5 + kernel.abs() / 128).all()


def test_the_ntk_ensemble_is_where_gradient_descent_takes_a_linear_model():
    features = torch.randn(5, 9, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    deviations, y = torch.linspace(0.1, 2, 9, dtype=torch.float64), torch.tensor([1.0, -2.0], dtype=torch.float64)
    kernels = wide_kernels(X, [1], [0])._replace(nngp=features * deviations**2 @ features.T, ntk=features @ features.T)
    weights = torch.cat([torch.zeros(1, 9), deviations.diag()])  # the mean, and each principal direction
    for _ in range(500):
        weights -= 0.05 * (weights @ features[:2].T - y) @ features[:2]
    mean, *others = weights @ features[2:].T
    spread = torch.stack(others) - mean
    torch.testing.assert_close(tuple(ntk_ensemble(kernels, y)), (mean, spread.T @ spread))


def test_the_posterior_is_the_conditional_from_the_precision_matrix():
    kernels, y = wide_kernels(X, [1, 2], [1, 0]), torch.tensor([1.0, -2.0], dtype=torch.float64)
    precision = (kernels.nngp + torch.tensor([0.25, 0.25, 0, 0]).diag()).inverse()
    covariance = precision[2:, 2:].inverse()
    expected = (-covariance @ precision[2:, :2] @ y, covariance)
    torch.testing.assert_close(tuple(nngp_posterior(kernels, y, noise_variance=0.25)), expected)


def test_repeated_inputs_are_refused():
    with pytest.raises(ValueError, match="repeated inputs"):
        nngp_posterior(wide_kernels(X[[0, 0, 1]], [1, 1], [1, 0]), torch.ones(2))
