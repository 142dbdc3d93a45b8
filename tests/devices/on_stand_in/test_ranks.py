"""Two ranks, each with a stand-in of its own. They start once, and take all the cases in turn."""

import os
import traceback
import warnings
from functools import partial

import pytest
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum, LFPPrediction, LyapunovExponents
from lfp_lightning.data import SyntheticData
from lfp_lightning.models import MLP
from lfp_lightning.testing.checks import first_difference
from lfp_lightning.testing.processes import start_fresh
from lfp_lightning.testing.subject import Subject
from lfp_lightning.watching.channel import Channel
from tests.callbacks.harness import assert_same_weights, assert_unnoticed, fit, make_trainer, steps_of
from tests.devices.stand_in.trainers import CountWaits


def on_two():
    from tests.devices.stand_in.ddp import on_fake_ddp  # It patches torch.distributed, so only the ranks import it.

    return on_fake_ddp()


def fit_on_two(callbacks=(), **options):
    return fit(callbacks, **on_two(), **options)


def built_in(**options):
    return [make(probe_size=9, **options) for make in (FrequencySpectrum, LFPPrediction, LyapunovExponents)]


def watching_changes_nothing():
    assert_unnoticed(fit_on_two, built_in(strict=True), [0, 2, 4])


def a_step_of_our_models_never_waits():
    waits = CountWaits()
    make_trainer([waits, *built_in(strict=True)], max_epochs=1, limit_val_batches=0, **on_two()).fit(
        MLP(1, hidden=[4]), SyntheticData(n_train=47, batch_size=7)
    )
    assert waits.ours() == {}, waits.ours()


def the_probe_is_sent_once():
    """A gather would allocate the probe once for each rank, on every device."""
    sizes, gather = [], Channel.objects

    def measured(channel, own, lengths):
        sizes.append(max(lengths))
        return gather(channel, own, lengths)

    x = torch.randn(20_000, 2)
    Channel.objects = measured
    try:
        fit_on_two([Blind(probe=x, strict=True)], max_epochs=1)
    finally:
        Channel.objects = gather
    assert 0 < max(sizes) < x.nbytes / 20


class Blind(Diagnostic):
    def measure(self, model, probe):
        return {"points": len(probe.x)}


def sync_batch_norm_is_read_and_the_twin_stands_down():
    run, diagnostics = partial(fit_on_two, sync_batchnorm=True), built_in()
    assert_same_weights(run(diagnostics), run())
    assert [steps_of(diagnostic) for diagnostic in diagnostics] == [[0, 2, 4], [], [0, 2, 4]]
    assert "SyncBatchNorm" in diagnostics[1].context["stood_down"]


class Plain(Subject):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))


class Zero(Plain):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=1e-2)


def the_twin_follows_a_sharded_optimizer():
    sharded, whole = (LFPPrediction(strict=True, probe_size=9) for _ in range(2))
    assert_same_weights(fit_on_two([sharded], module=Zero), fit_on_two([whole], module=Plain))
    assert sharded.history[-1]["gap"] > 0
    assert first_difference(sharded.history, whole.history) is None


CASES = [
    watching_changes_nothing,
    a_step_of_our_models_never_waits,
    the_probe_is_sent_once,
    sync_batch_norm_is_read_and_the_twin_stands_down,
    the_twin_follows_a_sharded_optimizer,
]


def run_cases(folder, port, rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    warnings.simplefilter("ignore")
    for case in CASES:
        try:
            case()
            outcome = "passed"
        except Exception:
            outcome = traceback.format_exc()
        (folder / f"{case.__name__}-{rank}").write_text(outcome)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks = start_fresh(partial(run_cases, folder, find_free_network_port()), 2)
    while not ranks.join():
        pass
    return folder


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, outcomes):
    for rank in range(2):
        outcome = (outcomes / f"{case.__name__}-{rank}").read_text()
        assert outcome == "passed", outcome
