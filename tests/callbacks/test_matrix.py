"""Every diagnostic, in every kind of run: the weights are bit-identical, and the readings are all there."""

import random
from collections import namedtuple
from functools import partial
from pathlib import Path

import lightning.pytorch as lightning
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lfp_lightning.testing.subject import Subject, subject_data
from tests.callbacks.harness import (
    Validated,
    assert_unnoticed,
    column,
    every_diagnostic,
    fit,
    largest,
    loader,
    make_trainer,
    seed,
)

X, Y = subject_data().tensors
EPOCHS = [0, 3, 6]


def batches_of(dataset, **options):
    return partial(DataLoader, dataset, 16, **options)


class Augmented(Dataset):
    """Draws from every generator there is, one of them its own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        noise = random.random() + np.random.random() + self.generator.random()  # noqa: NPY002
        return X[index] + 0.01 * (noise + torch.rand(())), Y[index]


class Stream(IterableDataset):
    """Has a position of its own, which a reader must not move."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        for _ in range(len(X)):
            self.position += 5
            yield X[self.position % len(X)], Y[self.position % len(X)]


class FromDicts(Subject):
    def training_step(self, batch):
        return {"loss": F.mse_loss(self(batch.pop("features")), batch["target"]), "ids": batch["id"]}


class WithExtraFields(Subject):
    def training_step(self, batch, batch_idx):
        x, y, weight, _ = batch
        return (weight[:, None] * (self(x) - y) ** 2).mean()


class NoForward(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Subject().net

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    configure_optimizers = Subject.configure_optimizers


Output = namedtuple("Output", "hidden logits")


class StructuredOutput(Subject):
    def forward(self, x):
        hidden = self.net[:-1](x)
        return Output(hidden, self.net[-1](hidden))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]).logits, batch[1])


class FlatTargets(Subject):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]).squeeze(1), batch[1])


class FlatOutputs(Subject):
    def forward(self, x):
        return self.net(x).squeeze()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0])[:, None], batch[1])


class FrozenNorm(Subject):
    def on_train_start(self):
        self.net[1].eval()


class Stateful(Subject):
    """Keeps a counter, a list of graphs and a generator, writes into its batch, and logs."""

    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, torch.Generator().manual_seed(1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen += len(x)
        return self.net(x + 1e-3 * torch.rand(2, generator=self.generator)) * (1 + 1e-3 * self.calls + 1e-5 * self.seen)

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        x *= 0.5
        self.losses.append(F.mse_loss(self(x), y) * (1 + self.current_epoch))
        self.log("loss", self.losses[-1])
        return self.losses[-1]

    def on_train_epoch_end(self):
        assert len(self.losses) == 3


class TokenModel(pl.LightningModule):
    def __init__(self, mixer):
        super().__init__()
        self.embedding, self.mixer, self.head = nn.Embedding(7, 8), mixer(), nn.Linear(8, 3)

    def forward(self, tokens):
        mixed = self.mixer(self.embedding(tokens))
        return self.head((mixed[0] if isinstance(mixed, tuple) else mixed).mean(1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    configure_optimizers = Subject.configure_optimizers


TOKENS = torch.randint(7, (47, 4), generator=torch.Generator().manual_seed(0))
TOKEN_BATCHES = batches_of(TensorDataset(TOKENS, TOKENS[:, 0] % 3), shuffle=True)


class Pinn(pl.LightningModule):
    """u″ = −sin x, with u(0) = 0."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x = batch.requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + x.sin()).square().mean() + self(torch.zeros(1, 1)).square().sum()

    configure_optimizers = Subject.configure_optimizers


class OtherNamespace(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Subject().net

    forward, training_step, configure_optimizers = Subject.forward, Subject.training_step, Subject.configure_optimizers


def validation():
    return loader(21, data_seed=1, shuffle=False)


RUNS = {
    "dropout, BatchNorm and shuffling": ({}, EPOCHS),
    "bf16-mixed": ({"precision": "bf16-mixed"}, EPOCHS),
    "bf16-true": ({"precision": "bf16-true"}, EPOCHS),
    "64-true": ({"precision": "64-true"}, EPOCHS),
    "fast_dev_run": ({"fast_dev_run": True}, [0, 1]),
    "max_steps": ({"max_steps": 4}, [0, 3, 4]),
    "accumulation and clipping": ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, [0, 2, 4]),
    "limited batches": ({"limit_train_batches": 2}, [0, 2, 4]),
    "lightning.pytorch": ({"module": OtherNamespace, "package": lightning}, EPOCHS),
    "validation in mid-epoch": ({"module": Validated, "val": validation, "val_check_interval": 2}, EPOCHS),
    "validation from epoch two": (
        {"module": Validated, "val": validation, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
        EPOCHS,
    ),
    "several validation loaders": ({"module": Validated, "val": lambda: [validation(), validation()]}, EPOCHS),
    "random transforms": ({"train": lambda: DataLoader(Augmented(), 16, shuffle=True)}, EPOCHS),
    "loader with a generator": ({"train": lambda: loader(generator=torch.Generator().manual_seed(3))}, EPOCHS),
    "iterable dataset": ({"train": lambda: DataLoader(Stream(), 16)}, EPOCHS),
    "dict batches": (
        {
            "module": FromDicts,
            "train": batches_of([{"id": i, "features": X[i], "target": Y[i]} for i in range(len(X))]),
        },
        EPOCHS,
    ),
    "extra fields": (
        {"module": WithExtraFields, "train": batches_of([(x, y, x.norm(), "name") for x, y in zip(X, Y, strict=True)])},
        EPOCHS,
    ),
    "no forward": ({"module": NoForward}, EPOCHS),
    "structured output": ({"module": StructuredOutput}, EPOCHS),
    "targets of shape (n,)": ({"module": FlatTargets, "train": batches_of(TensorDataset(X, Y[:, 0]))}, EPOCHS),
    "outputs of shape (n,)": ({"module": FlatOutputs}, EPOCHS),
    "frozen BatchNorm": ({"module": FrozenNorm}, EPOCHS),
    "a module with side effects": ({"module": Stateful}, EPOCHS),
    "tokens through attention": (
        {
            "module": partial(TokenModel, partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)),
            "train": TOKEN_BATCHES,
        },
        EPOCHS,
    ),
    "tokens through an LSTM": (
        {"module": partial(TokenModel, partial(nn.LSTM, 8, 8, batch_first=True)), "train": TOKEN_BATCHES},
        EPOCHS,
    ),
}


@pytest.mark.parametrize(("settings", "steps"), RUNS.values(), ids=RUNS)
def test_run_is_unchanged(settings, steps):
    assert_unnoticed(partial(fit, **settings), every_diagnostic(strict=True), steps)


def test_pinn_with_no_labels():
    spectrum, *others = every_diagnostic(strict=True)
    run = partial(fit, module=Pinn, train=batches_of(torch.linspace(-3, 3, 47)[:, None], shuffle=True))
    assert_unnoticed(run, [spectrum, *others, type(spectrum)(target=torch.sin, strict=True)], EPOCHS)
    assert 0 < others[0].history[-1]["gap"] < 1


@pytest.mark.parametrize("fused", [False, True])
def test_16_mixed_with_skipped_steps(fused):
    class Linear(Subject):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(2, 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1, fused=fused)

    def run(callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
        model = fit(callbacks, Linear, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], max_epochs=3)
        taken = int(model.trainer.optimizers[0].state[model.net.weight]["step"])
        assert 0 < taken < 8, "some steps must be skipped, and some taken"
        return model

    diagnostics = every_diagnostic(strict=True)
    assert_unnoticed(run, diagnostics, [0, 3, 6, 9])
    # The model is its own linearisation, and one step too many would open a gap of about 0.3.
    assert largest(column(diagnostics[1], "gap")) < 1e-2


@pytest.mark.parametrize("part", ["module", "submodule", "in place"])
def test_compiled_model_stays_compiled(part):
    calls = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: calls.append(1) or compiled(*arguments)

    def run(callbacks):
        torch._dynamo.reset()
        calls.clear()
        seed()
        model = fitted = Subject()
        if part == "module":
            fitted = torch.compile(model, backend=backend)
        elif part == "submodule":
            model.net = torch.compile(model.net, backend=backend)
        else:
            model.compile(backend=backend)
        make_trainer(callbacks).fit(fitted, loader(48))
        assert len(calls) == 6
        return model

    diagnostics = every_diagnostic(strict=True)
    assert_unnoticed(run, diagnostics, EPOCHS)
    assert diagnostics[1].history[-1]["gap"] > 0


def test_tuner():
    class Tunable(Subject):
        lr, batch_size = 1e-3, 4

        def train_dataloader(self):
            return loader(48, self.batch_size)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=self.lr)

    def run(callbacks):
        seed()
        model, trainer = Tunable(), make_trainer(callbacks)
        Tuner(trainer).lr_find(model, num_training=15, max_lr=0.1)
        Tuner(trainer).scale_batch_size(model, init_val=8, max_trials=2, steps_per_trial=1)
        model.batch_size = 16
        trainer.fit(model, loader(48))
        return model

    assert_unnoticed(run, every_diagnostic(strict=True), EPOCHS)


def test_second_fit_goes_on_and_evaluation_leaves_the_history_alone():
    def run(callbacks):
        model = fit(callbacks, Validated, val=validation)
        model.trainer.save_checkpoint("early.ckpt")
        model.trainer.validate(model, validation(), verbose=False)
        model.trainer.fit_loop.max_epochs = 3
        model.trainer.fit(model, loader(), validation())
        model.trainer.test(Validated(), validation(), ckpt_path="early.ckpt", verbose=False)
        return model

    assert_unnoticed(run, every_diagnostic(strict=True), [0, 3, 6, 9])


def test_a_new_trainer_starts_a_new_history():
    def run(callbacks):
        fit(callbacks, max_epochs=1)
        return fit(callbacks)

    assert_unnoticed(run, every_diagnostic(strict=True), EPOCHS)


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_alone_reads_once_despite_inference_mode(stage):
    model, diagnostics = Validated(), every_diagnostic(strict=True)
    getattr(make_trainer(diagnostics), stage)(model, validation(), verbose=False)
    assert diagnostics.pop(1).history == []  # a prediction has no training to follow
    for diagnostic in diagnostics:
        expected = diagnostic.read(model, validation().dataset)
        assert [diagnostic.scalars(reading) for reading in diagnostic.history] == [
            pytest.approx(diagnostic.scalars(expected))
        ]


def test_several_loggers_and_two_instances_of_each():
    def run(callbacks):
        return fit(callbacks, logger=[CSVLogger(name, version=len(callbacks)) for name in "ab"])

    diagnostics = every_diagnostic(strict=True) + every_diagnostic(strict=True, probe_size=9)
    assert_unnoticed(run, diagnostics, EPOCHS)
    for name in "ab":
        keys = Path(name, "lightning_logs/version_14/metrics.csv").read_text().splitlines()[0].split(",")
        assert len({key.split("/")[0] for key in keys if "/" in key}) == 14
        assert {"lfp/gap", "lfp_2/gap", "spectrum_2/low_error", "lyapunov/top", "sharpness/top_eigenvalue"} <= set(keys)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_on_a_gpu(precision):
    run = partial(fit, accelerator="cuda", devices=1, precision=precision)
    assert_unnoticed(run, every_diagnostic(strict=True), EPOCHS)
