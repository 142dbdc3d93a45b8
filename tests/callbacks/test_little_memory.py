"""A reading takes no more rows than training does, gives way when memory runs out, and leaves room for a step."""

import gc
import weakref

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import FrequencySpectrum, LyapunovExponents, diagnostics
from lfp_lightning.core.errors import is_out_of_memory
from lfp_lightning.measure.jacobians import growth
from lfp_lightning.measure.jacobians.lyapunov import lyapunov_exponents
from lfp_lightning.observing.modes import Mode
from lfp_lightning.record import Cause
from lfp_lightning.watching import memory, reader
from lfp_lightning.watching.member import Member
from tests.callbacks.harness import assert_same_weights, fit, steps_of

X = torch.linspace(-3, 3, 64)[:, None]


def points(batch_size):
    return DataLoader(TensorDataset(X, X.sin()), batch_size)


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(1, 16), nn.Linear(16, 1)

    def forward(self, x):
        return self.last(self.first(x).tanh())

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def failing_above(rows, monkeypatch, since=0):
    """From step `since`, a reading runs out of memory on more than that many rows."""
    read = Member.read

    def check(layer, inputs):
        if len(inputs[0]) > rows:
            raise torch.OutOfMemoryError("out of memory")

    def limited(member):
        if member.loop.step < since:
            return read(member)
        with nn.modules.module.register_module_forward_pre_hook(
            lambda layer, inputs: check(layer, inputs) if isinstance(layer, nn.Linear) else None
        ):
            return read(member)

    monkeypatch.setattr(Member, "read", limited)


def run(callbacks=(), **settings):
    return fit(callbacks, Net, lambda: points(16), **settings)


@pytest.mark.parametrize("options", [{}, {"probe": (X, X.sin())}, {"probe": TensorDataset(X, X.sin())}])
def test_no_call_has_more_rows_than_a_training_batch(options, monkeypatch):
    failing_above(6, monkeypatch)
    watching = [FrequencySpectrum(**options), LyapunovExponents(**options), *diagnostics()[:-1]]
    fit(watching, Net, lambda: points(6), lambda: points(64), max_epochs=1)
    assert [steps_of(one)[-1] for one in watching] == [11] * len(watching)
    assert not any(one.failures or "Memory" in str(one.context.get("notes")) for one in watching)


@pytest.mark.parametrize("since", [0, 5])
def test_a_reading_that_does_not_fit_is_made_in_pieces_and_gives_the_same_numbers(since, monkeypatch):
    whole, pieces = ([FrequencySpectrum(), LyapunovExponents()] for _ in range(2))
    run(whole)
    failing_above(4, monkeypatch, since)
    with pytest.warns(UserWarning, match="read on 1/. of a batch"):
        assert_same_weights(run(pieces), run())
    for one, other, key in zip(whole, pieces, ("total_error", "exponents"), strict=True):
        assert steps_of(other) == [0, 4, 8]
        assert "1/4 of a batch" in other.context["notes"][-1]
        assert float(other.history[-1][key]) == pytest.approx(float(one.history[-1][key]), rel=1e-4)


def test_one_that_never_fits_is_given_up_and_its_tensors_go_with_no_collection(monkeypatch):
    held = []

    def read(member):
        held.append(weakref.ref(block := torch.ones(1)))
        block.cycle = block
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(Member, "read", read)
    check = LambdaCallback(on_before_backward=lambda *_: pytest.fail("kept") if any(one() for one in held) else None)
    gc.disable()
    try:
        with pytest.warns(RuntimeWarning, match="stands down at step 0"):
            assert run([spectrum := FrequencySpectrum(), check]).trainer.global_step == 8
    finally:
        gc.enable()
    assert len(held) == 3
    assert [failure["cause"] for failure in spectrum.failures] == [Cause.OUT_OF_MEMORY.value]


def test_the_probes_are_dropped_if_a_step_would_not_fit_beside_them(monkeypatch):
    spectrum = FrequencySpectrum()

    def beside_the_probe(layer, inputs):
        if layer.training and "_errors" in vars(spectrum):
            raise torch.OutOfMemoryError("out of memory")

    unwatched = run()
    monkeypatch.setattr(reader, "is_limited", lambda device: True)
    with (
        nn.modules.module.register_module_forward_pre_hook(beside_the_probe),
        pytest.warns(RuntimeWarning, match="A training step would not fit"),
    ):
        assert_same_weights(run([spectrum]), unwatched)
    assert steps_of(spectrum) == [0]


def test_a_step_is_tried_before_anything_else_can_run_out_of_memory(monkeypatch):
    calls, set_up = [], Member.set_up
    monkeypatch.setattr(reader, "is_limited", lambda device: True)
    monkeypatch.setattr(reader, "try_a_step", lambda *_, **__: calls.append("step"))
    monkeypatch.setattr(Member, "set_up", lambda *arguments: calls.append("set-up") or set_up(*arguments))
    run([FrequencySpectrum()])
    assert calls[:3] == ["step", "set-up", "step"]


def test_on_the_host_a_step_must_fit_beside_the_graph_of_another(monkeypatch):
    losses, alive = [], []

    def run_step(model, batch):
        losses.append(weakref.ref(loss := model.training_step(batch, 0)))
        alive.append(sum(one() is not None for one in losses))
        return loss

    monkeypatch.setattr(memory, "run_step", run_step)
    memory.try_a_step(Net(), (X, X.sin()), Mode(), has_stepped=True)
    assert alive == [1, 1, 2]


def test_trying_a_step_changes_nothing_where_it_fits(monkeypatch):
    monkeypatch.setattr(reader, "is_limited", lambda device: True)
    assert_same_weights(run([spectrum := FrequencySpectrum()]), run())
    assert steps_of(spectrum) == [0, 4, 8]


def test_a_real_allocation_that_fails_is_known_as_one():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(refused.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_lanczos_finds_the_top_value_with_the_smallest_basis(monkeypatch):
    monkeypatch.setattr(growth, "_BASIS_VALUES", 1)
    torch.manual_seed(0)
    layer = nn.Linear(200, 200).double()
    found = lyapunov_exponents([layer], torch.randn(2, 200, dtype=torch.float64), k=1)
    assert found.converged.all()
    assert float(found.exponents[0]) == pytest.approx(float(torch.linalg.svdvals(layer.weight.data)[0].log()), abs=1e-5)
