"""`diagnostics()`, and the budget that it keeps. Time is a clock of the tests' own, which the work advances."""

import inspect
import time
import warnings
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning import report
from lfp_lightning.callbacks import (
    Diagnostic,
    FrequencySpectrum,
    LearningForecast,
    LFPPrediction,
    LyapunovExponents,
    UsageError,
    diagnostics,
)
from lfp_lightning.testing.checks import first_difference
from lfp_lightning.testing.subject import Subject
from lfp_lightning.watching import budget
from tests.callbacks.harness import assert_readings_are_finite, assert_same_weights, fit, steps_of


def wave(offset=0.0):
    x = (torch.arange(64.0)[:, None] + offset) / 32 - 1
    return DataLoader(TensorDataset(x, (torch.pi * x).sin()), 64)


class Fitting(Subject):
    def __init__(self, lr=0.02):
        super().__init__()
        self.net, self.lr = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)), lr

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def run(callbacks, steps=40, module=Fitting, val=lambda: wave(0.5), **settings):
    settings = {"max_epochs": steps, "check_val_every_n_epoch": 20} | settings
    return fit(callbacks, module, wave, val, **settings)


def test_it_takes_the_probe_that_the_warnings_ask_for():
    x, y = (one[::2] for one in wave().dataset.tensors)
    *watching, _ = callbacks = diagnostics(strict=True, probe=(x, y))
    model = run(callbacks, 12)
    sources = {one.name: one.context["probe_source"] for one in watching}
    assert sources == {"spectrum": "given", "held_out": "val", "forecast": "given", "lyapunov": "given"}
    assert watching[0].history[-1]["rmse"] == pytest.approx((model.net(x) - y).square().mean().sqrt().item())


@pytest.mark.parametrize(("lr", "expected"), [(0.02, "healthy"), (0.0, "not_learning")])
def test_it_prints_the_diagnosis_and_writes_the_report(lr, expected, capsys):
    *watching, closing = diagnostics(strict=True)
    assert_same_weights(*(run(callbacks, 300, lambda: Fitting(lr)) for callbacks in ([*watching, closing], [])))
    (finding,) = (one for one in report.findings([one.record for one in watching]) if one.diagnosis)
    printed = " ".join(capsys.readouterr().out.split())
    assert finding.diagnosis == expected and finding.text in printed and printed.endswith(f"Report: {closing.path}")
    assert "held_out" in closing.path.read_text(encoding="utf-8")
    assert steps_of(watching[0]) == steps_of(watching[1])
    for diagnostic in watching:
        assert_readings_are_finite(diagnostic)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_without_validation_data_it_says_that_they_are_missing(capsys, tmp_path):
    *watching, closing = callbacks = diagnostics(lfp=True, strict=True, report_path=tmp_path / "mine.html")
    run(callbacks, 300, val=None)
    assert [one.name for one in watching if one.history] == ["spectrum", "forecast", "lyapunov", "lfp"]
    assert "validation data" in " ".join(capsys.readouterr().out.split()) and closing.path == tmp_path / "mine.html"


def test_a_report_that_cannot_be_written_does_not_fail_the_fit(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="report could not be made"):
        model = run(diagnostics(report_path=tmp_path / "file" / "report.html"), 3)
    assert model.trainer.state.finished


def test_two_ranks_read_what_one_reads():
    one, two = diagnostics(budget=None, strict=True), diagnostics(strict=True)
    run(one, 20)
    run(two, 20, devices=2, strategy="ddp_fork")
    assert steps_of(two[0]) == steps_of(two[1]) and len(two[0].history) >= 8
    for alone, shared in zip(one[:2], two[:2], strict=True):
        errors = {reading["step"]: reading["total_error"] for reading in alone.history}
        common = {reading["step"]: reading["total_error"] for reading in shared.history if reading["step"] in errors}
        assert len(common) >= 8 and common == pytest.approx({step: errors[step] for step in common}, rel=1e-3)


def test_it_resumes():
    whole, resumed = diagnostics(budget=None, strict=True), diagnostics(budget=None, strict=True)
    run([*whole, ModelCheckpoint(".", "{step}", every_n_epochs=20, save_top_k=-1)], enable_checkpointing=True)
    run(resumed, ckpt_path="step=20.ckpt")
    for one, other in zip(resumed[:-1], whole[:-1], strict=True):
        assert one.history[-1]["step"] == 40 and first_difference(one.history, other.history, tolerance=0) is None


@pytest.mark.parametrize(
    ("arguments", "message"), [({"budget": 5}, "such as 0.05"), ({"axes": 1}, "does not take axes=")]
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        diagnostics(**arguments)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


class Slow(Diagnostic):
    fewest_readings = 4

    def __init__(self, clock, seconds, **options):
        super().__init__(**options)
        self.clock, self.seconds = clock, seconds

    def measure(self, model, probe):
        self.clock.now += self.seconds
        return {"value": 1.0}


def a_second_a_step(clock):
    return LambdaCallback(on_before_optimizer_step=lambda *_: setattr(clock, "now", clock.now + 1))


@pytest.mark.parametrize(("share", "seconds"), [(0.05, 1.0), (0.1, 1.0), (0.2, 3.0)])
def test_readings_use_most_of_the_budget_and_no_more(clock, share, seconds):
    slow = Slow(clock, seconds, budget=share, strict=True)
    run([a_second_a_step(clock), slow], 400)
    assert 0.75 * share <= len(slow.history) * seconds / 400 <= share


def test_a_short_run_gets_its_fewest_readings_whatever_they_cost(clock):
    slow = Slow(clock, 1000.0, budget=0.05, strict=True)
    run([a_second_a_step(clock), slow], 64)
    assert steps_of(slow) == [0, 2, 23, 42, 64]  # an early one, then 64 · (i / 4)^1.5


class TwoOptimizers(Fitting):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.01) for layer in self.net[::2]]


def test_the_fewest_readings_span_a_run_of_two_steps_a_batch_and_its_resumed_half(clock):
    whole, resumed = (Slow(clock, 1000.0, budget=0.05, strict=True) for _ in range(2))
    saving = ModelCheckpoint(".", "{epoch}", every_n_epochs=16, save_on_train_epoch_end=True, save_top_k=-1)
    run([a_second_a_step(clock), whole, saving], 32, TwoOptimizers, enable_checkpointing=True)
    run([a_second_a_step(clock), resumed], 32, TwoOptimizers, ckpt_path="epoch=15.ckpt")
    assert steps_of(whole) == [0, 2, 24, 42, 64]  # as above, at the next even step
    assert {42, 64} <= set(steps_of(resumed))


def test_ranks_whose_clocks_differ_decide_alike():
    class SlowOnOneRank(Diagnostic):
        def measure(self, model, probe):
            time.sleep(0.02 * self.trainer.global_rank)
            steps = self.map_rows(lambda rows, _: torch.full([len(rows)], self.trainer.global_step), probe.x)
            return {"spread": int(steps.max() - steps.min())}

    slow = SlowOnOneRank(budget=0.05, strict=True)
    run([slow], 60, devices=2, strategy="ddp_fork")
    assert {reading["spread"] for reading in slow.history} == {0} and steps_of(slow)[-1] == 60


@pytest.mark.parametrize(
    ("seconds", "schedule", "expected"), [(1, None, 1), (0.2, None, 0), (1, "log", 0), (99, [5], 0)]
)
def test_with_no_budget_costly_readings_are_mentioned_once(clock, seconds, schedule, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run([a_second_a_step(clock), Slow(clock, seconds, schedule=schedule)], 150)
    assert sum("Pass budget=0.05" in str(warning.message) for warning in caught) == expected


@pytest.mark.parametrize("built_in", [FrequencySpectrum, LearningForecast, LFPPrediction, LyapunovExponents])
def test_help_names_every_argument(built_in):
    names = inspect.signature(built_in).parameters.keys()
    assert names >= inspect.signature(Diagnostic).parameters.keys()
    assert [name for name in names if f" {name}:" not in built_in.__doc__] == []
