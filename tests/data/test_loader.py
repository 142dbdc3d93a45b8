import random

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn.utils import parameters_to_vector

from lfp_lightning.data import SyntheticData
from lfp_lightning.data.loader import BatchLoader, BatchShards, Points, prefetching_options
from lfp_lightning.models import MLP
from tests.runs.helpers import quiet_trainer


def rows_served(size, batch_size, rank=0, world_size=1, epoch=0):
    points = Points(torch.arange(size), torch.zeros(size))
    shards = BatchShards(points, batch_size, repeats=2, seed=0, rank=rank, world_size=world_size)
    shards.set_epoch(epoch)
    batches = [x.tolist() for x, _ in BatchLoader(points, shards)]
    assert len(batches) == len(shards)
    return batches


def test_the_ranks_share_out_the_very_batches_of_one_process():
    draw = random.Random(0)
    for _ in range(40):
        world_size = draw.randint(2, 5)
        size = draw.randint(world_size, 40)
        batch_size = draw.randint(world_size, size)
        whole = rows_served(size, batch_size)
        shares = [rows_served(size, batch_size, rank, world_size) for rank in range(world_size)]
        assert sorted(row for batch in whole for row in batch) == sorted(2 * list(range(size)))
        assert all(part for share in shares for part in share)
        joined = [sorted(row for part in parts for row in part) for parts in zip(*shares, strict=True)]
        if 0 < size % batch_size < world_size:  # The last batch is too small to share, and joins the one before.
            assert sorted(row for batch in joined for row in batch) == sorted(2 * list(range(size)))
        else:
            assert joined == [sorted(batch) for batch in whole]


def test_each_epoch_has_its_own_order_and_the_global_generator_is_left_alone():
    state = torch.get_rng_state()
    assert rows_served(20, 5) == rows_served(20, 5) != rows_served(20, 5, epoch=1)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("step", [7, 12])
def test_a_run_resumed_within_or_after_an_epoch_ends_at_the_same_weights(step, prefetch, monkeypatch):
    if prefetch:
        monkeypatch.setattr(SyntheticData, "loader_options", lambda self: prefetching_options())

    def trained(callbacks=(), ckpt_path=None):
        torch.manual_seed(0)
        model = MLP(1, hidden=[4])
        trainer = quiet_trainer(max_epochs=4, callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
        trainer.fit(model, SyntheticData(batch_size=8), ckpt_path=ckpt_path)
        return parameters_to_vector(model.parameters())

    whole = trained([ModelCheckpoint("saved", "{step}", every_n_train_steps=step, save_top_k=-1)])
    assert torch.equal(trained(ckpt_path=f"saved/step={step}.ckpt"), whole)


def test_a_batch_with_fewer_points_than_ranks_is_refused():
    data = SyntheticData(n_train=2)
    data.trainer = quiet_trainer(devices=3)
    with pytest.raises(ValueError, match="cannot be shared by 3 ranks"):
        data.train_dataloader()
