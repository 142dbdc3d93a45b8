"""A library from each of six fields, with no arguments: the training and held-out figures are the library's own."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.harness import seed
from tests.libraries.own_metrics import close_to, trainer, watched
from tests.libraries.set_ups import series


class Wrapper(pl.LightningModule):
    """What a user writes around a library's network and loss."""

    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch, "train")

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self.net, batch, "val"), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def fitted(model, callbacks, steps, *loaders):
    trainer(callbacks, steps).fit(model, *loaders)
    return model


def test_a_temporal_fusion_transformer_is_judged_by_its_median():
    import pandas as pd
    from pytorch_forecasting import RMSE, QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

    frame = pd.DataFrame({"group": "a", "time": np.arange(110), "y": 20 + series(110)})
    lengths = {"max_encoder_length": 12, "max_prediction_length": 6}
    train = TimeSeriesDataSet(frame[:81], "time", "y", ["group"], time_varying_unknown_reals=["y"], **lengths)
    datasets = train, TimeSeriesDataSet.from_dataset(train, frame[61:], stop_randomization=True)

    def run(callbacks):
        model = TemporalFusionTransformer.from_dataset(train, hidden_size=8, learning_rate=0.02, loss=QuantileLoss())
        return fitted(model, callbacks, 16, *(one.to_dataloader(one is train, 16) for one in datasets))

    model, *spectra, diagnosis = watched(run)
    for spectrum, dataset in zip(spectra, datasets, strict=True):
        x, y = next(iter(dataset.to_dataloader(False, 64)))
        with torch.no_grad():
            output = model.eval()(x)
        expected = [RMSE()(model.to_prediction(output), y), QuantileLoss()(output.prediction, y)]
        assert [spectrum.history[-1]["term_sizes"][0], spectrum.history[-1]["loss"]] == close_to(expected)
    assert diagnosis.value != "unstable"


def test_a_monai_segmenter_has_its_dice_overlap():
    from monai.losses import DiceLoss
    from monai.metrics import DiceMetric
    from monai.networks import one_hot
    from monai.networks.nets import UNet

    seed()
    masks = (F.interpolate(torch.randn(24, 1, 4, 4), size=16, mode="bilinear") > 0.2).float()
    parts = list(zip((masks + 0.5 * torch.randn_like(masks)).split(16), masks.split(16), strict=True))
    dice = DiceLoss(to_onehot_y=True, softmax=True)

    def run(callbacks):
        model = Wrapper(UNet(2, 1, 2, (4, 8), (2,)), lambda net, batch, _: dice(net(batch[0]), batch[1]))
        return fitted(model, callbacks, 20, *(DataLoader(TensorDataset(*part), 8) for part in parts))

    model, *spectra, diagnosis = watched(run)
    for spectrum, (x, y) in zip(spectra, parts, strict=True):
        logits = model.net(x).detach()
        overlap = DiceMetric(include_background=False)(one_hot(logits.argmax(1, keepdim=True), 2), one_hot(y, 2))
        found = spectrum.history[-1]
        assert [found["overlap"], found["loss"]] == close_to([overlap.nanmean(), dice(logits, y)])
        assert found["band_error"].isfinite().any()
    assert "a Dice overlap of" in diagnosis.text


def test_chemprop_is_read_in_the_unit_that_it_trains_in():
    from chemprop import data, models
    from chemprop import nn as layers

    smiles = [f"{'C' * count}{end}" for count in range(1, 9) for end in ("", "O", "N", "Cl", "C(=O)O", "c1ccccc1")]
    points = [data.MoleculeDatapoint.from_smi(one, np.array([40.0 + 3 * len(one)])) for one in smiles]
    datasets = data.MoleculeDataset(points[::3] + points[1::3]), data.MoleculeDataset(points[2::3])
    scaler = datasets[0].normalize_targets()
    datasets[1].normalize_targets(scaler)

    def loaders():
        return [data.build_dataloader(one, 16, shuffle=False) for one in datasets]

    def run(callbacks):
        unscale = layers.UnscaleTransform.from_standard_scaler(scaler)
        head = layers.RegressionFFN(input_dim=16, hidden_dim=16, output_transform=unscale)
        model = models.MPNN(layers.BondMessagePassing(d_h=16), layers.MeanAggregation(), head)
        trainer(callbacks, 20).fit(model, *loaders())
        return model

    model, *spectra, diagnosis = watched(run)
    for spectrum, loader in zip(spectra, loaders(), strict=True):
        own = trainer([], 1).validate(model, loader, verbose=False)[0]["val_loss"]
        found = spectrum.history[-1]
        assert [found["loss"], found["term_sizes"][0] ** 2] == close_to([own, own])
        assert "band_error" not in found
    assert "held out" in diagnosis.text


def test_an_anomalib_student_is_read_as_it_trains_though_eval_mode_gives_scores():
    from anomalib.data import ImageBatch
    from anomalib.models import Stfpm

    seed()
    batches = [ImageBatch(image=torch.rand(4, 3, 32, 32)) for _ in range(3)]

    def run(callbacks):
        import timm

        extras = dict.fromkeys(("pre_processor", "post_processor", "evaluator", "visualizer"), False)
        with pytest.MonkeyPatch.context() as patch:  # The teacher's weights would be downloaded.
            create = timm.create_model
            patch.setattr(timm, "create_model", lambda *args, **kwargs: create(*args, **kwargs | {"pretrained": False}))
            model = Stfpm(layers=["layer1", "layer2"], **extras)
        loaders = [DataLoader(part, batch_size=None, collate_fn=lambda one: one) for part in (batches[:2], batches[2:])]
        return fitted(model, callbacks, 12, *loaders)

    model, spectrum, held_out, diagnosis = watched(run)
    assert diagnosis.value != "overfitting"
    model.eval().model.training = True  # so that it gives features
    with torch.no_grad():
        assert held_out.history[-1]["loss"] == close_to(model.loss(*model.model(batches[2].image)))
        model.model.student_model.train()
        own = np.mean([model.loss(*model.model(batch.image)) for batch in batches[:2]])
    assert spectrum.history[-1]["loss"] == close_to(own)


def test_simclr_in_lightly_has_its_loss_and_the_share_of_pairs_that_it_finds():
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead

    seed()
    things = torch.randn(48, 12)
    parts = list(zip(*((things + 0.4 * torch.randn_like(things)).split(32) for _ in range(2)), strict=True))
    contrast = NTXentLoss()

    def run(callbacks):
        net = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), SimCLRProjectionHead(16, 16, 8))
        model = Wrapper(net, lambda net, views, _: contrast(net(views[0]), net(views[1])))
        return fitted(model, callbacks, 20, *(DataLoader(TensorDataset(*part), 16) for part in parts))

    model, spectrum, held_out, _ = watched(run)
    for one, part in ((held_out, parts[1]), (spectrum, parts[0])):
        model.train(one is spectrum)
        with torch.no_grad():
            pairs = [[model.net(view) for view in views] for views in DataLoader(TensorDataset(*part), 16)]
        both = [F.normalize(torch.cat(pair)) for pair in pairs]
        nearest = torch.stack([(rows @ rows.T - 3 * torch.eye(32)).argmax(1) for rows in both])
        found = (nearest == torch.arange(32).roll(16)).float().mean()
        expected = [np.mean([contrast(*pair) for pair in pairs]), found]
        assert [one.history[-1]["loss"], one.history[-1]["accuracy"]] == close_to(expected)


def test_a_node_classifier_is_held_out_by_its_validation_mask():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GCN
    from torchmetrics.functional import accuracy

    seed()
    nodes = torch.arange(200)
    graph = Data(torch.randn(200, 32), torch.stack([nodes, nodes.roll(1)]), y=torch.randint(4, (200,)))
    graph.train_mask, graph.val_mask = nodes < 60, nodes >= 60

    def loss(net, graph, split):
        mask = graph[f"{split}_mask"]
        return F.cross_entropy(net(graph.x, graph.edge_index)[mask], graph.y[mask])

    def run(callbacks):
        model = Wrapper(GCN(32, 32, 2, 4, dropout=0.1), loss)
        return fitted(model, callbacks, 60, GraphLoader([graph]), GraphLoader([graph]))

    model, *spectra, diagnosis = watched(run)
    logits = model.eval().net(graph.x, graph.edge_index).detach()
    for spectrum, mask in zip(spectra, (graph.train_mask, graph.val_mask), strict=True):
        expected = accuracy(logits[mask], graph.y[mask], "multiclass", num_classes=4)
        assert spectrum.history[-1]["accuracy"] == close_to(expected)
        assert spectrum.history[-1]["loss"] == close_to(F.cross_entropy(logits[mask], graph.y[mask]))
    assert diagnosis.value == "overfitting"
