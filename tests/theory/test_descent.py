import pytest
import torch

from lfp_lightning.theory.descent import KernelDescent
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel
from tests.theory.points import ball, relative_error

KERNEL = TwoLayerKernel(1.0, 1.0, 2.0)


@pytest.mark.parametrize("batch_size", [None, 3, 15])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.5, "dampening": 0.3}]
)
def test_follows_torch_sgd_on_a_linear_model_with_the_same_kernel(options, batch_size):
    points, y = ball(25, 2), ball(20, 3, seed=1)
    features = torch.linalg.cholesky(KERNEL(points))
    weight = torch.zeros(25, 3, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.3, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
    descent = KernelDescent(KERNEL, points[:20], y)
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        rows = None if batch_size is None else torch.randint(20, (batch_size,), generator=generator)
        descent.step(descent.gradient(rows), schedule.get_last_lr()[0], **options)
        error = features[:20] @ weight - y
        optimizer.zero_grad()
        ((error if rows is None else error[rows]).square().sum(1).mean() / 2).backward()
        optimizer.step()
        schedule.step()
    for part in (slice(20, None), slice(20), slice(22, None), slice(23, None), slice(20, None)):
        assert relative_error(descent.displacement(points[part]), (features @ weight.detach())[part]) < 1e-12


def test_many_points_on_a_line_keep_their_row_numbers():
    x, y, probe, rows = ball(20_000, 1), ball(20_000, 2, seed=1), ball(30, 1, seed=2), torch.tensor([7, 19_000, 7])
    descent = KernelDescent(KERNEL, x, y)
    descent.step(descent.gradient(), 0.3)
    descent.step(descent.gradient(rows), 0.3)
    alpha = 0.3 * y / len(x)
    alpha = alpha.index_add(0, rows, y[rows] - KERNEL(x[rows], x) @ alpha, alpha=0.1)
    assert relative_error(descent.displacement(probe), KERNEL(probe, x) @ alpha) < 1e-12
    assert relative_error(descent.displacement(x)[:30], KERNEL(x[:30], x) @ alpha) < 1e-12


def test_resumes_from_its_state(tmp_path):
    x, y = ball(12, 2), ball(12, 1, seed=1)
    first, second = KernelDescent(KERNEL, x, y), KernelDescent(KERNEL, x, y)
    first.step(first.gradient(), 0.3, 0.9)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for descent in (first, second):
        descent.step(descent.gradient(), 0.3, 0.9)
    assert torch.equal(first.displacement(x), second.displacement(x))
    with pytest.raises(ValueError, match="same training set"):
        KernelDescent(KERNEL, x[:5], y[:5]).load_state_dict(first.state_dict())


def test_notices_points_changed_in_place():
    x, probe = ball(5, 2), ball(3, 2, seed=1)
    descent = KernelDescent(KERNEL, x, x)
    descent.step(descent.gradient(), 1.0)
    descent.displacement(probe)
    probe *= 0.5
    torch.testing.assert_close(descent.displacement(probe), KERNEL(probe, x) @ x / 5)


@pytest.mark.parametrize(("y", "message"), [(torch.zeros(4), "5 inputs but 4"), (torch.full((5,), torch.nan), "NaN")])
def test_refuses_bad_targets(y, message):
    with pytest.raises(ValueError, match=message):
        KernelDescent(KERNEL, ball(5, 2), y)
