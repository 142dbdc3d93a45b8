"""FSDP2 on two real ranks, on the CPU."""

import os
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment, find_free_network_port
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from lfp_lightning.callbacks import FrequencySpectrum, LFPPrediction, LyapunovExponents
from lfp_lightning.record import Record
from lfp_lightning.report import load_run
from lfp_lightning.runs import train
from lfp_lightning.testing.checks import first_difference
from lfp_lightning.testing.processes import start_fresh
from lfp_lightning.testing.subject import Subject
from tests.callbacks.harness import fit, loader, steps_of


class Whole(Subject):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1))

    def validation_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)

    def on_train_end(self):
        weights = [w.full_tensor() if hasattr(w, "full_tensor") else w for w in self.state_dict().values()]
        self.trained = torch.cat([weight.flatten() for weight in weights])


class Sharded(Whole):
    def configure_model(self):
        for part in (*self.net[:3:2], self):  # The last layer is the root's, which FSDP2 leaves whole after a pass.
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def on_each_rank(port, rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    # Full batches give the same weights as one process. 257 points are two calls on one rank and one on the other.
    run = partial(fit, train=partial(loader, 258, 258), val=partial(loader, 10, 10, 1, shuffle=False), max_epochs=3)

    def spectra():
        given = loader(257).dataset.tensors
        return [FrequencySpectrum(strict=True, probe_size=257), FrequencySpectrum(strict=True, probe=given)]

    def sharded(callbacks):
        strategy = ModelParallelStrategy(2, 1, timeout=timedelta(seconds=60))
        return run(callbacks, Sharded, devices=2, strategy=strategy, plugins=[Started()])

    watching, others = spectra(), [LFPPrediction(), LyapunovExponents()]
    with pytest.warns(RuntimeWarning, match="sharded") if rank == 0 else nullcontext():
        assert torch.equal(sharded([*watching, *others]).trained, sharded([]).trained)
    torch.save([diagnostic.record.to_state() for diagnostic in (*watching, *others)], f"rank-{rank}.pt")
    train_and_resume()
    if rank == 0:
        torch.distributed.destroy_process_group()
        run(alone := spectra(), Whole)
        torch.save([diagnostic.record.to_state() for diagnostic in alone], "alone.pt")


def train_and_resume():
    """Each epoch's checkpoint is a folder, which has to replace the one before."""

    class Fed(Sharded):
        def train_dataloader(self):
            return loader(16, 16)

        def val_dataloader(self):
            return loader(4, 4)

    for name, epochs, start in [("whole", 3, None), ("part", 2, None), ("resumed", 3, "part")]:
        torch.manual_seed(0)
        strategy = ModelParallelStrategy(2, 1, timeout=timedelta(seconds=60))
        settings = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "plugins": [Started()]}
        spectrum = FrequencySpectrum(strict=True)
        train(
            Fed(), callbacks=[spectrum], run_dir=name, ckpt_path=start, max_epochs=epochs, wandb="disabled", **settings
        )


class Started(LightningEnvironment):
    creates_processes_externally = True

    def teardown(self):
        pass


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch runs FSDP2 on GPUs only")
def test_a_sharded_model_has_the_spectrum_of_the_whole_one_and_the_other_diagnostics_stand_down():
    ranks = start_fresh(partial(on_each_rank, find_free_network_port()), 2)
    while not ranks.join():
        pass
    alone, *shared = (
        [Record.from_state(s) for s in torch.load(f"{name}.pt")] for name in ("alone", "rank-0", "rank-1")
    )
    for records in shared:
        assert [steps_of(record) for record in records] == [[0, 1, 2, 3]] * 2 + [[]] * 2
        for record, expected in zip(records, alone, strict=False):
            assert first_difference(record.history, expected.history) is None
    whole, resumed = (load_run(path).records[0] for path in ("whole", "resumed/checkpoints/last.ckpt"))
    assert steps_of(resumed) == [0, 1, 2, 3] and first_difference(resumed.history, whole.history) is None
    assert [path.name for path in Path("resumed/checkpoints").iterdir()] == ["last.ckpt"]
