"""What follows from a run's having one owner: shared probes, a verdict that no clock changes, and no silent end."""

import itertools
import multiprocessing
import os
import pickle
import pickletools
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, LearningRateFinder
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning import callbacks as public
from lfp_lightning import report
from lfp_lightning.callbacks import FrequencySpectrum, LearningForecast, LFPPrediction, diagnostics
from lfp_lightning.observing.observation import Observation
from lfp_lightning.record import Cause, Record, failure_cause
from lfp_lightning.testing.checks import first_difference
from lfp_lightning.watching import budget
from lfp_lightning.watching.schedule import Schedule
from tests.callbacks.harness import assert_same_weights, fit, steps_of
from tests.callbacks.test_recommended import Fitting, run


def points(count, seed=0, batch_size=128):
    x = torch.rand(count, 1, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return lambda: DataLoader(TensorDataset(x, (3 * x).sin() + 0.5 * (11 * x).sin()), batch_size)


def test_each_split_is_observed_once_beyond_its_first_batch_and_replayed_once_a_reading(monkeypatch):
    observed, looks = [], []
    initialise, look = Observation.__init__, Observation.look
    monkeypatch.setattr(Observation, "__init__", lambda *a, **k: observed.append(len(a[2])) or initialise(*a, **k))
    monkeypatch.setattr(Observation, "look", lambda self, *a, **k: looks.append(1) or look(self, *a, **k))
    spectrum, held_out, forecast, lyapunov = watching = diagnostics(strict=True)[:-1]
    fit(watching, Fitting, points(4096), points(512, 1), max_steps=26)
    assert observed == [1, 16, 1, 4]
    assert len(looks) == 2 * len(spectrum.history) and steps_of(spectrum) == steps_of(held_out)
    assert [one.context["probe_size"] for one in watching] == [2048, 512, 2048, 32]
    assert set(steps_of(lyapunov)) <= set(steps_of(spectrum))
    errors = {reading["step"]: reading["band_error"] for reading in spectrum.history}
    assert steps_of(forecast) == [0, 25, 26]
    for reading in forecast.history:
        torch.testing.assert_close(reading["band_error"], errors[reading["step"]], rtol=0, atol=0, equal_nan=True)


def test_a_subclass_that_reads_other_weights_neither_takes_nor_spoils_the_shared_errors():
    class OfZeros(FrequencySpectrum):
        def measure(self, model, probe):
            for weight in model.parameters():
                weight.zero_()
            return super().measure(model, probe)

    before, zeros, after = watching = [FrequencySpectrum(), OfZeros(), FrequencySpectrum()]
    run(watching, 3)
    assert first_difference(before.history, after.history, tolerance=0) is None
    assert zeros.history[-1]["total_error"] == pytest.approx(1) != before.history[-1]["total_error"]


def test_the_clock_decides_how_often_we_read_and_nothing_else(monkeypatch):
    def watched(seconds_a_step, seconds_a_look):
        clock, ticks = SimpleNamespace(now=0.0), itertools.count()
        monkeypatch.setattr(
            budget, "time", SimpleNamespace(perf_counter=lambda: clock.now + seconds_a_look * next(ticks))
        )
        stepping = LambdaCallback(on_before_optimizer_step=lambda *_: setattr(clock, "now", clock.now + seconds_a_step))
        fit(
            [stepping, *(watching := diagnostics(strict=True)[:-1])], Fitting, points(512), points(64, 1), max_epochs=14
        )
        return watching

    idle, busy = watched(1.0, 0.0), watched(0.0, 1.0)
    assert len(idle[0].history) > 1.5 * len(busy[0].history)
    assert first_difference(idle[2].history, busy[2].history, tolerance=0) is None
    verdicts = [report.findings([one.record for one in watching])[0] for watching in (idle, busy)]
    assert verdicts[0] == verdicts[1] and verdicts[0].diagnosis is not None


@pytest.mark.parametrize("seed", range(5))
def test_the_next_step_of_a_schedule_is_the_next_that_its_rule_names(seed):
    listed = torch.randint(400, (5,), generator=torch.Generator().manual_seed(seed)).tolist()
    twentieths = {next(step for step in range(1, 1001) if step**20 >= 10**k) for k in range(61)}
    for schedule, due in [
        (Schedule(None, 7 + seed, listed), {*listed, *range(0, 1100, 7 + seed)}),
        (Schedule(None, None, "log"), twentieths),
    ]:
        assert [schedule.next_after(step) for step in range(999)] == [min(s for s in due if s > k) for k in range(999)]


def test_diagnostics_that_are_added_on_resuming_give_no_verdict():
    run([], 20).trainer.save_checkpoint("half.ckpt")
    run(watching := diagnostics()[:-1], 40, ckpt_path="half.ckpt")
    found = report.findings([one.record for one in watching])[0]
    assert found.diagnosis is None and "begin at step 20" in found.text


def test_readings_go_on_after_a_rate_finder_as_if_it_had_not_run():
    class Later(LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 3:
                self.lr_find(trainer, module)

    def watching():
        return [FrequencySpectrum(strict=True), LFPPrediction(strict=True)]

    searched, plain = watching(), watching()
    model = run([Later(num_training_steps=5, update_attr=False), *searched], -1, max_steps=8)
    assert_same_weights(model, run(plain, -1, max_steps=8))
    assert [steps_of(one) for one in searched] == [list(range(9))] * 2
    assert searched[1].history[-1]["gap"] == pytest.approx(plain[1].history[-1]["gap"], rel=1e-4)


def test_a_diagnostic_that_had_stood_down_says_so_again_on_resuming():
    class GivesUp(FrequencySpectrum):
        def measure(self, model, probe):
            if model.global_step:
                raise public.NotApplicableError("It is tired")
            return super().measure(model, probe)

    for steps, checkpoint in ((2, None), (4, "run.ckpt")):
        with pytest.warns(RuntimeWarning, match="no more readings. It is tired"):
            run([giving_up := GivesUp()], steps, ckpt_path=checkpoint).trainer.save_checkpoint("run.ckpt")
    assert [failure_cause(failure) for failure in giving_up.failures] == [Cause.NOT_APPLICABLE]


def test_a_run_that_stops_early_between_forecasts_still_ends_with_one():
    stopping = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", trainer.global_step == 27)
    )
    run([forecast := LearningForecast(method="extrapolation"), stopping], 99)
    assert steps_of(forecast) == [0, 25, 27]


@pytest.mark.parametrize("settings", [{}, {"devices": 2, "strategy": "ddp_fork"}], ids=["one process", "workers"])
def test_ctrl_c_gives_the_report_of_what_was_read(settings):
    def interrupt(trainer, *_):
        if trainer.global_step == 13:
            trainer.strategy.barrier()
            if settings and trainer.is_global_zero:  # A terminal sends it to the parent too.
                os.kill(os.getppid(), signal.SIGINT)
            raise KeyboardInterrupt

    # A shell's background job ignores the signal, and the parent would then wait for ever.
    handler, others = signal.signal(signal.SIGINT, signal.default_int_handler), set(multiprocessing.active_children())
    try:
        with pytest.raises(SystemExit):
            run([*diagnostics(report_path="report.html"), LambdaCallback(on_train_batch_end=interrupt)], 99, **settings)
    finally:
        signal.signal(signal.SIGINT, handler)
    for worker in set(multiprocessing.active_children()) - others:
        worker.join(60)
    page = Path("report.html").read_text(encoding="utf-8")
    assert "This run was interrupted." in page and "Diagnosis" in page


def test_a_pickle_holds_arguments_and_state_under_public_names():
    watching = [*diagnostics(), LFPPrediction(loss=nn.functional.mse_loss)]
    run(watching, 26)
    stored = pickle.dumps(watching)
    texts = {text for _, text, _ in pickletools.genops(stored) if isinstance(text, str)}
    classes = [getattr(public, name) for name in public.__all__]
    assert {text for text in texts if text.startswith("lfp_lightning.")} <= {c.__module__ for c in [*classes, Record]}
    assert "Fitting" not in texts
    for loaded, original in zip(pickle.loads(stored), watching, strict=True):
        if isinstance(original, public.Diagnostic):
            assert first_difference(loaded.history, original.history, tolerance=0) is None
            assert loaded.options == original.options
