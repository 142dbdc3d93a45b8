import pytest
import torch

from lfp_lightning.theory.kernel import distances
from lfp_lightning.theory.products import (
    LineProduct,
    RememberedProduct,
    StoredProduct,
    TiledProduct,
    largest_eigenvalue,
)
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel
from tests.theory.points import ball, relative_error

KERNEL = TwoLayerKernel(1.0, 2.0, 1.5)


@pytest.mark.parametrize("square", [True, False])
@pytest.mark.parametrize("d", [1, 3])
def test_products_equal_the_plain_matrix(d, square, monkeypatch):
    monkeypatch.setattr(LineProduct, "_STRETCH", 64)
    centres = ball(600, d).round(decimals=2)  # with ties on a line
    x = centres if square else ball(530, d, seed=1, radius=1.4)
    alpha, rows = ball(600, 2, seed=2), torch.tensor([5, 5, 300, 1])
    expected = KERNEL.block(x, centres) @ alpha
    chosen = KERNEL.product(x, centres)
    assert isinstance(chosen, LineProduct) == (d == 1)
    for product in (chosen, TiledProduct(KERNEL.block, x, centres)):
        assert relative_error(product(alpha), expected) < 1e-12
        assert relative_error(product.rows(alpha, rows), expected[rows]) < 1e-12


class Counting(StoredProduct):
    calls = 0

    def __call__(self, alpha):
        self.calls += 1
        return super().__call__(alpha)


def test_a_long_full_batch_run_needs_few_true_products():
    x = ball(600, 2)
    gram, y = KERNEL(x) / 600, torch.sin(6 * x)[:, :1]
    counting = Counting(gram)
    product = RememberedProduct(counting, 600, 600)
    alpha, plain = torch.zeros_like(y), torch.zeros_like(y)
    for _ in range(1500):
        alpha, plain = alpha - 0.3 * (product(alpha) - y), plain - 0.3 * (gram @ plain - y)
    assert relative_error(alpha, plain) < 1e-9
    assert counting.calls < 100


def test_remembering_survives_a_full_basis_and_nan():
    gram = KERNEL(ball(20, 2))
    product = RememberedProduct(StoredProduct(gram), 20, 20)
    for seed in range(12):
        alpha = ball(20, 1 + seed % 7, seed=seed)
        assert relative_error(product(alpha), gram @ alpha) < 1e-12
        alpha[3] = torch.nan
        assert product(alpha).isnan().all()


@pytest.mark.parametrize("seed", range(20))
def test_a_slight_departure_from_the_remembered_span_is_noticed(seed):
    gram, known = KERNEL(ball(200, 2)), ball(200, 3, seed=seed)
    product = RememberedProduct(StoredProduct(gram), 200, 200)
    product(known)
    # One column leaves the span, in one entry; the others repeat it, are far smaller, or vanish.
    alpha = torch.stack([known[:, 0], known[:, 1], known[:, 1], 1e-9 * known[:, 2], 0 * known[:, 0]], dim=1)
    alpha[seed, 1:3] += 1e-8
    torch.testing.assert_close(product(alpha), gram @ alpha, rtol=0, atol=1e-11)


@pytest.mark.parametrize("n", [1, 5, 200])
def test_largest_eigenvalue(n):
    gram = KERNEL(ball(n, 4))
    expected = torch.linalg.eigvalsh(gram)[-1].item()
    assert largest_eigenvalue(StoredProduct(gram), n, gram.device) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("d", [1, 2, 3, 8])
def test_distances_are_accurate_for_close_pairs_far_from_the_origin(d):
    x = 1e6 + ball(30, d)
    x = torch.cat([x, x[:5] + 1e-8])
    torch.testing.assert_close(distances(x, x), (x[:, None] - x).norm(dim=2), rtol=1e-9, atol=0)
