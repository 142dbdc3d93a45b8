import pickle
import signal
from functools import partial
from pathlib import Path

import lightning
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import wandb
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from torch import nn

import lfp_lightning
from lfp_lightning.core.errors import UsageError
from lfp_lightning.cures import Cure, ScaleWeights
from lfp_lightning.wording import percent
from tests.callbacks.harness import QUIET
from tests.cures.subject import OPTIONS, Net, assert_same_weights, by_hand, error_of, loaders, points, read_runs
from tests.wandb_files import records

SLOW = partial(Net, dropout=0.1)
VAL = points(64, 1)


def try_cures(build, *data, **options):
    return lfp_lightning.try_cures(build, *data or loaders(), **OPTIONS | {"max_steps": 40} | options)


def finished(build=Net, steps=40):
    """A run that is not watched, which saves the test the diagnostics' time."""
    return by_hand(build, loaders()[0], steps=steps).trainer


@pytest.fixture(scope="module")
def slow():
    return try_cures(SLOW, max_steps=60)


def test_the_table_gives_the_errors_of_the_run_and_of_the_model(slow):
    before, after = error_of(by_hand(SLOW, loaders()[0], steps=60), *VAL), error_of(slow.model, *VAL)
    assert (slow.tried[0].error, slow.best.error, slow.gain) == pytest.approx((before, after, before / after), 1e-5)
    assert after < before / 2 and slow.verified and type(slow.model) is Net
    text = " ".join(str(slow).split())
    assert f"as it is 60 {percent(before)}" in text and f"falls from {percent(before)} to {percent(after)}." in text
    assert f"What to change: Multiply the learning rate by {slow.best.cures[0].factor:g}." in text


def test_the_trials_keep_to_the_budget(slow):
    steps = [row.steps - 60 * any(hasattr(cure, "start") for cure in row.cures) for row in slow.tried[1:]]
    assert 100 < slow.steps == sum(steps) <= 120


def test_every_restart_is_the_users_own_run_with_that_change_though_it_waited_in_mid_epoch(slow):
    restarts = [row for row in slow.tried[1:] if row.steps < 60]
    assert len(restarts) >= 4 and any(row.steps % 5 for row in restarts)
    for row in restarts:
        assert error_of(by_hand(SLOW, loaders()[0], row.callbacks(), 60), *VAL) == pytest.approx(row.error, 1e-5)


def test_the_winners_callbacks_make_the_same_model_in_one_run(slow):
    assert "train on" in slow.best.name
    assert_same_weights(by_hand(SLOW, loaders()[0], slow.best.callbacks(), 60), slow.model)


def test_the_page_has_the_table_the_curves_and_both_pictures_and_leaves_the_model_alone(slow):
    before = error_of(slow.model, *VAL)
    page = slow.report("new/cures.html").read_text()
    assert percent(slow.best.error) in page and page.index("<h2>Before") < page.index("<h2>After")
    assert page.count("<img") == 3 and slow._repr_html_().count("<img") == 1
    assert error_of(slow.model, *VAL) == before


def test_a_standardised_model_is_saved_and_loaded_as_its_class_makes_it():
    units = {"scale": 50.0, "shift": 200.0}
    run = by_hand(partial(Net, 0.01), loaders(**units)[0], steps=40).trainer
    result, val = try_cures(partial(Net, 0.01), *loaders(**units), run=run), points(64, 1, **units)
    assert result.best.name.startswith("standardised inputs and targets")
    result.save("cured.ckpt")
    for model in (result.model, Net.load_from_checkpoint("cured.ckpt"), pickle.loads(pickle.dumps(result.model))):
        assert error_of(model, *val) == pytest.approx(result.best.error, 1e-3) and result.best.error < 0.3


def test_if_nothing_helps_the_run_comes_back_as_it_was_and_is_not_repeated():
    class Counting(Net):
        steps = 0

        def on_before_optimizer_step(self, optimizer):
            Counting.steps += 1

    run = finished(Counting)
    run.save_checkpoint("last.ckpt")
    result = try_cures(Counting, run="last.ckpt", score=lambda module: 1.0, budget=1)
    assert result.best is None and result.gain == 1 and "No cure beat the run's best score" in str(result)
    assert Counting.steps - 40 == result.steps <= 40
    assert_same_weights(result.model, run.lightning_module)


def test_a_users_cure_can_win_and_one_that_raises_or_diverges_loses():
    class Raising(Cure):
        def on_train_batch_end(self, *_):
            raise OSError("<b>no</b>")

    def solve(net):
        net.layers = nn.Linear(2, 1)
        net.layers.weight[:], net.layers.bias[:] = torch.tensor([1.0, -0.6]), 0

    own = [
        Raising("raises"),
        Cure("diverges", build=partial(Net, torch.inf)),
        Cure("linear", solve, change="Be linear."),
    ]
    result = try_cures(Net, run=finished(), cures=own, budget=0.5)
    failures = {row.name: row.failure for row in result.tried if row.failure}
    assert failures == {"raises": "raised OSError: <b>no</b>", "diverges": "diverged"}
    assert result.best.change.startswith("Be linear.") and error_of(result.model, *VAL) < 0.25
    assert "<b>" not in result._repr_html_()


def test_a_run_that_diverges_is_cured():
    def sgd(parameters):
        return torch.optim.SGD(parameters, 2.0)

    def loss(net, batch):
        return F.mse_loss(net(batch[0]), batch[1])

    build, options = lambda: nn.Linear(2, 1), {"loss": loss, "optimizer": sgd, "batch_size": 16, "max_steps": 100}
    result = try_cures(build, points(80, 0), VAL, **options)
    assert result.tried[0].failure == "diverged" and "where the run diverged" in " ".join(str(result).split())
    assert type(result.model) is nn.Linear and error_of(result.model, *VAL) < 0.3


def test_a_pinn_is_unverified_without_a_score():
    def loss(net):  # u′ = 1 with u(0) = 0
        x = torch.linspace(0, 1, 8)[:, None].requires_grad_()
        slope = torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]
        return (slope - 1).square().mean() + net(torch.zeros(1, 1)).square().mean()

    def build():
        return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    x, options = torch.linspace(0, 1, 20)[:, None], {"loss": loss, "optimizer": torch.optim.Adam, "max_steps": 20}
    alone = try_cures(build, None, **options)
    assert not alone.verified and alone.measure == "training loss" and "Unverified" in str(alone)
    assert alone.best.error == pytest.approx(loss(alone.model).item(), 1e-4)
    scored = try_cures(build, None, score=lambda net: (net(x) - x).abs(), budget=1, **options)
    assert scored.verified and "Unverified" not in str(scored)
    assert scored.best.error == pytest.approx((scored.model(x) - x).abs().mean().item())


def test_a_module_of_the_other_lightning_that_optimises_by_hand_and_stops_early_is_cured():
    class ByHand(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.layer = False, nn.Linear(2, 1)

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(F.mse_loss(self.layer(batch[0]), batch[1]))
            self.optimizers().step()
            self.trainer.should_stop |= self.global_step == 30

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.003)

    (run := lightning.Trainer(max_epochs=50, **OPTIONS | QUIET)).fit(ByHand(), loaders()[0])
    result = try_cures(ByHand, run=run, max_steps=None, max_epochs=50)
    assert result.steps <= 60 and error_of(result.model.layer, *VAL) == pytest.approx(result.best.error, 1e-5)


def test_ctrl_c_returns_the_best_so_far(request):
    # A shell ignores SIGINT in the jobs that it starts in the background.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    class Pressed(Net):
        def on_train_batch_end(self, *_):
            if self.global_step == 18 and self.optimizers().param_groups[0]["lr"] > 1e-3:
                signal.raise_signal(signal.SIGINT)

    run, handlers = finished(), [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)]
    result = try_cures(Pressed, run=run)
    assert result.interrupted and result.best.steps < 18 and "Interrupted" in str(result)
    assert error_of(result.model, *VAL) == pytest.approx(result.best.error, 1e-5)
    assert [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_the_users_files_loggers_and_random_numbers_are_left_alone(capsys):
    class Writing(Net):
        def on_train_epoch_end(self):
            Path("notes.txt").write_text("a trial's")
            self.logger.log_metrics({"epoch": 1})
            self.trainer.save_checkpoint("mine.ckpt")
            print("an epoch")

    Path("notes.txt").write_text("the user's")
    run, (train, val) = finished(), loaders()
    train.generator = train.sampler.generator = torch.Generator().manual_seed(1)
    states = torch.get_rng_state(), train.generator.get_state()
    own = {"logger": CSVLogger("logs"), "callbacks": [ModelCheckpoint("saved")], "enable_progress_bar": True}
    result = try_cures(Writing, train, val, run=run, **own)
    assert not any(row.failure for row in result.tried) and result.best
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("notes.txt", "the user's")]
    assert all(map(torch.equal, states, (torch.get_rng_state(), train.generator.get_state())))
    printed = capsys.readouterr()
    assert "an epoch" not in printed.out and "Trying cures" in printed.err


def test_with_wandb_the_trials_form_a_group_beside_the_users_run(tmp_path):
    class Logging(Net):
        def on_train_batch_end(self, *_):
            wandb.log({"mine": 1})

    own = wandb.init(project="theirs", dir=tmp_path)
    result = try_cures(Logging, run=finished(), budget=0.1)
    assert wandb.run is own and own.step == 0
    own.finish()
    runs = [next(one.run for one in records(path) if one.HasField("run")) for path in tmp_path.rglob("run-*.wandb")]
    grouped = [(run.display_name, run.project) for run in runs if run.run_group == result.wandb_group]
    assert sorted(grouped) == sorted((row.name, "theirs") for row in result.tried) and len(runs) == len(grouped) + 1


def test_an_offline_wandb_logger_gets_each_rows_curve_offline_and_its_own_run_is_not_started(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")  # Lightning lets `offline=True` overrule it.
    logger = WandbLogger(project="theirs", save_dir="logs", offline=True)
    Path("logs").mkdir()
    result = try_cures(Net, run=(run := finished(steps=10)), logger=logger, max_steps=10, budget=0.2)
    logged = {one.name: one for one in read_runs(Path("logs"))}
    assert logged.keys() == {row.name for row in result.tried} and len(logged) > 1
    assert logged["as it is"].summary["best held-out error"] == pytest.approx(error_of(run.lightning_module, *VAL))
    for row in result.tried:
        one = logged[row.name]
        assert (one.project, one.group, one.config["change"]) == ("theirs", result.wandb_group, row.change)
        assert {reading["_step"]: reading["held-out error"] for reading in one.rows} == pytest.approx(row.curve)
        assert one.summary["won"] == (row is result.best)


def test_a_wandb_logger_that_was_given_a_run_puts_the_trials_in_that_runs_project():
    own = wandb.init(project="theirs")
    try_cures(Net, run=finished(steps=10), logger=WandbLogger(experiment=own), max_steps=10, budget=0.1)
    own.finish()
    assert {(one.project, bool(one.group)) for one in read_runs(Path())} == {("theirs", False), ("theirs", True)}


def briefly(build, *data, steps=10, **options):
    """With hardly a trial."""
    return try_cures(build, *data, run=finished(build, steps), max_steps=steps, budget=0.1, **options)


class Configured(Net):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["unit"] = "metres"

    def on_load_checkpoint(self, checkpoint):
        self.unit = checkpoint["unit"]


def test_a_saved_model_loads_with_its_one_config_and_what_its_hook_stores():
    result = briefly(partial(Configured, {"lr": 0.01, "decay": 0.0, "schedule": None, "weight": None}))
    result.save("new/cured.ckpt")
    loaded = Configured.load_from_checkpoint("new/cured.ckpt")
    assert (loaded.hparams.lr, loaded.unit) == (0.01, "metres")
    assert_same_weights(loaded, result.model)


def test_the_pictures_of_a_run_that_has_a_cure_already_are_of_its_trained_weights():
    earlier = ScaleWeights(["layers.0.weight"], 5)
    run = by_hand(Net, loaders()[0], [earlier], 10).trainer
    result = try_cures(Net, run=run, callbacks=[earlier], max_steps=10, budget=0.1)
    training, *_ = next(iter(result.look().values()))
    assert training.history[0]["total_error"] == pytest.approx(error_of(run.lightning_module, *points(80, 0)), 1e-4)


def test_a_class_that_is_only_named_after_dropout_is_no_dropout():
    class NetWithDropout(Net):
        pass

    assert not any(row.failure for row in briefly(NetWithDropout).tried)


SHARED = Net()


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (SHARED, {}, "function that returns a fresh module"),
        (lambda: SHARED, {}, "same weights twice"),
        (lambda: nn.Linear(2, 1), {}, "Return a LightningModule"),
        (Net, {"max_steps": None}, "how long the run is"),
        (Net, {"max_steps": 3}, "too short"),
        (Net, {"budget": 0}, "positive number"),
        (Net, {"cures": ["rate"]}, "instances of Cure"),
        (Net, {"cures": Cure("alone")}, "instances of Cure"),
        (Net, {"score": lambda module: "good"}, "must return a number"),
        (Net, {"score": lambda: 1}, "score failed"),
        (Net, {"devices": 2}, "one device"),
        (Net, {"devices": "2", "trainer": lambda *_, **__: pytest.fail("It got two.")}, "one device"),
        (Net, {"engine": "ray"}, "ray.init"),
        (Net, {"run": pl.Trainer(**QUIET)}, "whose fit has ended"),
        (Net, {"loss": F.mse_loss}, "gives functions"),
    ],
)
def test_bad_input_is_refused_before_training(build, options, message, monkeypatch):
    monkeypatch.setattr(Net, "on_before_optimizer_step", lambda *_: pytest.fail("It trained."), raising=False)
    with pytest.raises(UsageError, match=message):
        try_cures(build, **options)


def test_a_run_with_no_held_out_data_is_refused():
    with pytest.raises(UsageError, match="Pass val="):
        try_cures(Net, loaders()[0])
