"""Nine ways in which people really train, each inside its own library, at a tiny size and with no download.

`SET_UPS[name](callbacks, steps)` seeds everything, trains, and returns the trained LightningModule.
"""

import math

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.harness import QUIET, seed

SET_UPS = {}


def set_up(function):
    def run(callbacks=(), steps=6, **sizes):
        seed()
        return function(list(callbacks), steps, **sizes)

    SET_UPS[function.__name__] = run
    return run


class Wrapper(pl.LightningModule):
    """What a user writes around a library's network: a step and an optimizer."""

    def __init__(self, net, step, lr=1e-3):
        super().__init__()
        self.net, self.step, self.lr = net, step, lr

    def training_step(self, batch, batch_idx):
        loss = self.step(self.net, batch)
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=self.lr)


def train(model, loader, callbacks, steps):
    pl.Trainer(max_steps=steps, max_epochs=-1, callbacks=callbacks, accelerator="cpu", **QUIET).fit(
        model.train(), loader
    )
    return model


def series(length):
    t = np.arange(length)
    return (np.sin(2 * np.pi * t / 48) + 0.5 * np.sin(2 * np.pi * t / 12) + 0.3 * np.sin(np.pi * t / 2)).astype(
        "float32"
    )


@set_up
def pina_poisson(callbacks, steps):
    from pina import Condition, Trainer
    from pina.domain import CartesianDomain
    from pina.equation import Equation
    from pina.model import FeedForward
    from pina.operator import laplacian
    from pina.problem import SpatialProblem
    from pina.solver import PhysicsInformedSingleModelSolver

    def poisson(x, u):
        return laplacian(u, x, components=["u"], d=["x"]) + math.pi**2 * torch.sin(math.pi * x.extract(["x"]))

    class Poisson(SpatialProblem):
        output_variables = ["u"]  # noqa: RUF012 - as PINA asks for them
        spatial_domain = CartesianDomain({"x": [0.0, 1.0]})
        domains = {"inside": spatial_domain, "edge": spatial_domain.partial()}  # noqa: RUF012
        conditions = {  # noqa: RUF012
            "inside": Condition(domain="inside", equation=Equation(poisson)),
            "edge": Condition(domain="edge", equation=Equation(lambda x, u: u.extract(["u"]))),
        }

    problem = Poisson()
    problem.discretise_domain(64, "grid", domains=["inside"])
    problem.discretise_domain(2, "grid", domains=["edge"])
    solver = PhysicsInformedSingleModelSolver(problem, FeedForward(1, 1, inner_size=12))
    Trainer(solver, max_epochs=steps, accelerator="cpu", callbacks=callbacks, **QUIET).train()
    return solver


@set_up
def darts_nbeats(callbacks, steps, width=16, length=131):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    settings = {"accelerator": "cpu", "callbacks": callbacks, "max_steps": steps} | QUIET
    model = NBEATSModel(
        24,
        12,
        num_stacks=2,
        num_layers=2,
        layer_widths=width,
        n_epochs=steps,
        random_state=0,
        pl_trainer_kwargs=settings,
    )
    return model.fit(TimeSeries.from_values(series(length))).model


@set_up
def neuralforecast_nhits(callbacks, steps):
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    class Returning(pl.Callback):
        """neuralforecast trains deep copies of its callbacks."""

        def on_fit_end(self, trainer, _):
            for mine, trained in zip(callbacks, trainer.callbacks, strict=False):
                vars(mine).update(vars(trained))

    frame = pd.DataFrame({"unique_id": "a", "ds": np.arange(200), "y": 20 + series(200)})
    sizes = {"mlp_units": 3 * [[16, 16]], "windows_batch_size": 64, "scaler_type": "standard"}
    model = NHITS(12, 24, max_steps=steps, accelerator="cpu", callbacks=[*callbacks, Returning()], **sizes, **QUIET)
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(frame)
    return forecaster.models[0]


def texts(count, vocabulary, longest=9):
    lengths = torch.randint(3, longest + 1, (count,))
    return [torch.randint(1, vocabulary, (int(length),)) for length in lengths]


def padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@set_up
def masked_classifier_with_lora(callbacks, steps, count=24, batch=8, longest=9, **config):
    from peft import LoraConfig, get_peft_model
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = config or {"vocab_size": 30, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}
    net = DistilBertForSequenceClassification(DistilBertConfig(**sizes))
    net = get_peft_model(net, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"]))

    def collate(rows):
        return {"labels": torch.stack([row[0] % 2 for row in rows]), **padded(rows)}

    loader = DataLoader(texts(count, 30, longest), batch, shuffle=True, collate_fn=collate)
    return train(Wrapper(net, lambda net, batch: net(**batch).loss), loader, callbacks, steps)


@set_up
def causal_model_with_padding(callbacks, steps):
    from transformers import GPT2Config, GPT2LMHeadModel

    def collate(rows):
        batch = padded(rows)
        return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] > 0, -100)}

    net = GPT2LMHeadModel(
        GPT2Config(vocab_size=30, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    loader = DataLoader(texts(24, 30), 8, shuffle=True, collate_fn=collate)
    return train(Wrapper(net, lambda net, batch: net(**batch).loss), loader, callbacks, steps)


def images(count, channels, side):
    labels = torch.arange(count) % 3
    return TensorDataset(torch.rand(count, channels, side, side) + labels[:, None, None, None] / 3, labels)


@set_up
def timm_resnet18(callbacks, steps, count=24, batch=8, side=16):
    import timm

    model = Wrapper(timm.create_model("resnet18", num_classes=3), lambda net, b: F.cross_entropy(net(b[0]), b[1]))
    return train(model, DataLoader(images(count, 3, side), batch, shuffle=True), callbacks, steps)


@set_up
def neuraloperator_fno(callbacks, steps, count=24, batch=8, side=12, channels=8, modes=6, layers=2):
    from neuralop import LpLoss
    from neuralop.models import FNO

    x = torch.randn(count, 1, side, side)
    rows = [{"x": field, "y": field.roll(1, -1) + field.roll(1, -2)} for field in x]
    net, loss = FNO((modes, modes), 1, 1, channels, n_layers=layers), LpLoss(d=2)
    model = Wrapper(net, lambda net, batch: loss(net(batch["x"]), batch["y"]))
    return train(model, DataLoader(rows, batch, shuffle=True), callbacks, steps)


class Autoencoder(pl.LightningModule):
    """As in Lightning's own first tutorial: it flattens in the step, ignores the label, and `forward` only encodes."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 64))

    def forward(self, x):
        return self.encoder(x)

    def training_step(self, batch, batch_idx):
        x = batch[0].view(len(batch[0]), -1)
        return F.mse_loss(self.decoder(self.encoder(x)), x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


@set_up
def autoencoder(callbacks, steps):
    return train(Autoencoder(), DataLoader(images(24, 1, 8), 8, shuffle=True), callbacks, steps)


class Siren(nn.Module):
    """It returns its coordinates too, ready to be differentiated by, as the usual implementation does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 16), nn.Linear(16, 16), nn.Linear(16, 1)])

    def forward(self, coordinates):
        coordinates = coordinates.clone().detach().requires_grad_()
        return self.layers[2](self.layers[1]((10 * self.layers[0](coordinates)).sin()).sin()), coordinates


@set_up
def siren_on_a_whole_image(callbacks, steps):
    axis = torch.linspace(-1, 1, 48)
    grid = torch.cartesian_prod(axis, axis)
    picture = (3 * grid[:, :1]).sin() * (9 * grid[:, 1:]).cos()
    model = Wrapper(Siren(), lambda net, batch: ((net(batch[0])[0] - batch[1]) ** 2).mean())
    return train(model, DataLoader([(grid, picture)], batch_size=1), callbacks, steps)
