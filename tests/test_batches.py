from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset, SubsetRandomSampler, TensorDataset

from lfp_lightning.core.batches import count_rows, sample
from lfp_lightning.core.unpacking import output_tensor, split_batch

X = torch.arange(20.0)
DATA = TensorDataset(X, -X)


@pytest.mark.parametrize(
    "source",
    [
        list(zip(X, -X, strict=True)),
        Subset(DATA, range(20)),
        DataLoader(DATA, 3, shuffle=True, drop_last=True),
        DataLoader(DATA, 3, sampler=DistributedSampler(DATA, 3, 1)),
        DataLoader(Subset(DATA, range(20)), batch_sampler=BatchSampler(range(20), 4, False)),
        DataLoader(DATA, batch_size=None, sampler=BatchSampler(range(20), 4, False)),
    ],
)
def test_the_same_rows_whatever_serves_them(source):
    x, y = sample(source, 7)
    assert (x.tolist(), y.tolist()) == (sample(DATA, 7)[0].tolist(), (-x).tolist())
    assert len(x.unique()) == 7
    assert (sample(source)[0].tolist(), count_rows(source)) == (X.tolist(), 20)


def test_a_subset_sampler_keeps_the_other_split_out():
    loader = DataLoader(DATA, 2, sampler=SubsetRandomSampler([9, 3, 4]))
    assert sample(loader, 100)[0].tolist() == [3, 4, 9]


def test_ready_made_batches_are_joined_and_repeats_are_not():
    assert sample(DataLoader([(X[:8], X[:8]), (X[8:], X[8:])], batch_size=None))[0].tolist() == X.tolist()
    assert sample(DataLoader([(X, X)] * 100, batch_size=None), 50)[0].tolist() == X.tolist()


def test_several_loaders_keep_their_structure():
    loaders = {"inside": DataLoader(DATA, 2), "edge": DataLoader(TensorDataset(X[:2]))}
    assert sample(loaders, 5, lambda batch: batch["inside"])[0].tolist() == sample(DATA, 5)[0].tolist()


def test_a_collate_function_pads_the_whole_sample_alike():
    ragged = [torch.ones(length) for length in (1, 2, 5)]
    loader = DataLoader(ragged, 1, collate_fn=lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
    assert sample(loader)[0].sum(1).tolist() == [1, 2, 5]


@dataclass
class Example:
    signal: torch.Tensor
    label: torch.Tensor


def test_inputs_and_targets_are_inferred_only_where_unambiguous():
    assert split_batch(Example(X, -X))[1][1] == -1
    assert split_batch({"anything": X, "path": "a"})[1] is None
    for batch in ({"x": X, "u": X}, {"a": X, "b": X, "y": X}, ([X, X], X), "text"):
        with pytest.raises(ValueError, match="unpack="):
            split_batch(batch)


def test_the_prediction_in_a_structured_output():
    assert output_tensor({"loss": X.sum(), "scores": X}) is X
    assert output_tensor((X, (X, X))) is X
    with pytest.raises(ValueError, match="forward="):
        output_tensor({"mean": X, "variance": X})
