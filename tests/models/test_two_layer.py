import math

import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import LyapunovExponents
from lfp_lightning.data import SyntheticData
from lfp_lightning.measure.tangent.kernel import tangent_kernel
from lfp_lightning.models import TwoLayerNet
from tests.theory.points import ball, relative_error

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize(("d", "outputs"), [(1, 1), (3, 2), (40, 3)])
@pytest.mark.parametrize(("rows", "width"), [(16, 32), (9, 30), (1200, 30)])
def test_values_and_gradients_are_those_of_equation_5(rows, width, d, outputs, activation):
    torch.manual_seed(0)
    net = TwoLayerNet(d, width, 1.0, 2.0, 1.0, activation=activation, out_features=outputs).double()
    with torch.no_grad():
        net.a += torch.randn_like(net.a)
    x = ball(rows, d).requires_grad_()
    plain = getattr(torch, activation)(x @ net.w.T + net.w.norm(dim=1) * net.c) @ net.a / math.sqrt(width)
    results = [(f, torch.autograd.grad(f.sin().sum(), [x, *net.parameters()])) for f in (net(x), plain)]
    torch.testing.assert_close(*results)
    assert [g.stride() for g in results[0][1][1:]] == [parameter.stride() for parameter in net.parameters()]


def test_starts_at_zero_with_fixed_magnitudes_and_takes_images():
    net = TwoLayerNet(12, 4096, a_scale=3.0, w_scale=5.0, bias_range=2.0)
    assert not net(torch.randn(600, 3, 2, 2)).any()
    assert (net.a.abs() == 3).all()
    torch.testing.assert_close(net.w.norm(dim=1), torch.full((4096,), 5.0))
    assert 1.99 < net.c.abs().max() <= 2


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_halves_cancel_exactly_at_any_size(dtype, activation):
    torch.manual_seed(0)
    limits = torch.tensor([14, 300, 200, 3])
    for d, half, rows, outputs in (torch.rand(60, 4) * limits + 1).int().tolist():
        net = TwoLayerNet(d, 2 * half, activation=activation, out_features=outputs).to(dtype)
        x = torch.randn(rows, d, dtype=dtype)
        assert torch.equal(net(x), x.new_zeros(len(x), outputs))


def test_sobol_draws_are_closer_to_the_kernel_than_independent_ones():
    torch.manual_seed(0)
    x = ball(8, 1).float()
    nets = [TwoLayerNet(1, 4096, 1.0, 1.0, 2.0, sampling=sampling) for sampling in ("sobol", "independent")]
    sobol, independent = (relative_error(tangent_kernel(net, x), net.lfp_kernel()(x)) for net in nets)
    assert 5 * sobol < independent < 0.1


def test_outputs_share_one_kernel_and_do_not_interact():
    torch.manual_seed(0)
    net, x = TwoLayerNet(2, 8192, 1.0, 1.0, 2.0, out_features=3), ball(5, 2).float()
    expected = torch.einsum("ij,kl->ikjl", net.lfp_kernel()(x), torch.eye(3, dtype=torch.float64))
    assert relative_error(tangent_kernel(net, x, per_output=True), expected) < 0.01


@pytest.mark.parametrize("options", [{}, {"width": 8}, {"bias_range": 0.2}, {"activation": "tanh"}])
def test_the_stable_rate_is_one_over_the_top_eigenvalue(options):
    torch.manual_seed(0)
    net, x = TwoLayerNet(**{"in_features": 2, "width": 2048} | options), ball(40, 2).float()
    top = torch.linalg.eigvalsh(tangent_kernel(net, x))[-1].item() / 40
    assert net.stable_lr(x) == pytest.approx(1 / top, rel=0.02)


def test_single_rows_in_high_dimension_get_a_rate_that_none_of_them_overshoots():
    torch.manual_seed(0)
    net, x = TwoLayerNet(64, 1024, 1.0, 0.1, 0.01), ball(64, 64).float()
    curvature = tangent_kernel(net, x).diagonal().max()
    assert net.stable_lr(x, batch_size=1) * curvature < 2 < net.stable_lr(x) * curvature


def test_rate_and_kernel_survive_a_checkpoint(tmp_path):
    torch.manual_seed(0)
    net, data = TwoLayerNet(width=512, a_scale=2.0, momentum=0.5), SyntheticData(repeats=20)
    kernel, trainer = net.lfp_kernel(), Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(net, data)
    x, y = data.points("train")
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(
        48 / torch.linalg.eigvalsh(kernel(x))[-1].item()
    )
    assert (net(x) - y).norm() < 0.8 * y.norm()
    trainer.save_checkpoint(tmp_path / "net.ckpt")
    loaded = TwoLayerNet.load_from_checkpoint(tmp_path / "net.ckpt")
    assert (loaded.lr, loaded.momentum, loaded.lfp_kernel()) == (net.lr, 0.5, kernel)
    assert torch.equal(loaded(x), net(x))


def test_a_resumed_fit_keeps_its_rate_and_a_fit_on_other_data_chooses_again():
    def fit(net, data, epochs, **options):
        trainer = Trainer(max_epochs=epochs, enable_checkpointing=False, **QUIET)
        trainer.fit(net, data, **options)
        return trainer

    torch.manual_seed(0)
    net, resumed, data = TwoLayerNet(width=16), TwoLayerNet(width=16), SyntheticData(repeats=5)
    fit(net, data, 1).save_checkpoint("net.ckpt")
    assert fit(resumed, data, 2, ckpt_path="net.ckpt").optimizers[0].param_groups[0]["lr"] == resumed.lr == net.lr
    other = SyntheticData(bounds=(10.0, 30.0), repeats=1)
    expected = net.stable_lr(other.points()[0])
    fit(net, other, 1)
    assert net.lr == expected != resumed.lr


class Reporting(TwoLayerNet):
    def on_train_end(self):
        torch.save(self.optimizers().param_groups[0]["lr"], f"lr{self.global_rank}.pt")


def test_every_rank_takes_the_rate_of_the_whole_training_set():
    x = ball(21, 1).float()
    net = Reporting(width=256)
    trainer = Trainer(max_steps=1, devices=2, strategy="ddp_fork", enable_checkpointing=False, **QUIET)
    trainer.fit(net, DataLoader(TensorDataset(x, x), batch_size=21))
    assert torch.load("lr0.pt") == torch.load("lr1.pt") == net.stable_lr(x)


def test_learns_to_classify():
    torch.manual_seed(0)
    x = ball(60, 2).float()
    labels = (x > 0).sum(1)
    net = TwoLayerNet(2, 256, bias_range=1.0, momentum=0.9, out_features=3, task="classification")
    Trainer(max_steps=150, enable_checkpointing=False, **QUIET).fit(net, DataLoader([(x, labels)] * 150, None))
    assert (net(x).argmax(1) == labels).float().mean() > 0.85
    with pytest.raises(ValueError, match="squared loss"):
        net.lfp_kernel()


def test_says_which_assumption_fails():
    net = TwoLayerNet(width=4)
    with pytest.raises(ValueError, match="stable_lr"):
        net.configure_optimizers()
    with pytest.raises(ValueError, match="in_features=1"):
        net(torch.zeros(2, 3))
    net.c.requires_grad_(False)
    with pytest.raises(ValueError, match="frozen: c"):
        net.lfp_kernel()
    with pytest.raises(ValueError, match="even width"):
        TwoLayerNet(width=5)


def test_its_exponent_is_the_log_of_its_slope():
    torch.manual_seed(0)
    net, x = TwoLayerNet(width=64, antisymmetric=False, magnitudes="gaussian"), ball(5, 1).float().requires_grad_()
    slopes = torch.autograd.grad(net(x).sum(), x)[0]
    reading = LyapunovExponents(layers=[net]).read(net, x.detach())
    assert reading["exponents"].item() == pytest.approx(slopes.abs().log().mean().item(), rel=1e-4)
