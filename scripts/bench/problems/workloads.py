"""Training runs in other people's libraries, at sizes that people use and two cores can bear.

Each takes the Trainer's arguments and the steps in an epoch, and trains from a fixed seed on generated data.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.models import CoordinateNet

Workload = Callable[[dict[str, Any], int], None]


class _Wrapper(LightningModule):
    def __init__(self, net: nn.Module, step: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.net, self.step = net, step

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.step(self.net, batch)

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=3e-4)


def _fit(model: LightningModule, tensors: list[Tensor], batch: int, steps: int, options: dict[str, Any]) -> None:
    """On the first ``steps`` batches. The rest are held out."""
    train, val = (
        TensorDataset(*(t[rows] for t in tensors)) for rows in (slice(batch * steps), slice(batch * steps, None))
    )
    Trainer(**options).fit(model.train(), DataLoader(train, batch, shuffle=True), DataLoader(val, batch))


def _rows(batch: int, steps: int) -> int:
    torch.manual_seed(0)
    return batch * (steps + steps // 10)


def siren(options: dict[str, Any], steps: int) -> None:
    """Width 256 on all 128 × 128 pixels at once."""
    torch.manual_seed(0)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 128)] * 2)
    picture = (40 * grid.square().sum(1, keepdim=True)).sin() * (3 * grid[:, :1]).cos()
    model = _Wrapper(CoordinateNet(hidden=[256] * 3), lambda net, b: F.mse_loss(net(b[0][0]), b[1][0]))
    Trainer(**options).fit(model, DataLoader(TensorDataset(*(t.expand(steps, -1, -1) for t in (grid, picture)))))


def nbeats(options: dict[str, Any], steps: int) -> None:
    """darts' N-BEATS with 10 stacks of width 256, from 96 steps to 48, in batches of 128."""
    from darts import TimeSeries
    from darts.models import NBEATSModel

    t = np.arange(_rows(128, steps) + 2 * 143)
    values = sum(np.sin(2 * np.pi * t / period) for period in (48, 12, 4)) + 0.1 * np.random.default_rng(0).normal(
        size=len(t)
    )
    train, val = (TimeSeries.from_values(part.astype("float32")) for part in np.split(values, [128 * steps + 143]))
    epochs = options["max_epochs"]
    model = NBEATSModel(
        96, 48, num_stacks=10, batch_size=128, n_epochs=epochs, random_state=0, pl_trainer_kwargs=options
    )
    model.fit(train, val_series=val)


def resnet18(options: dict[str, Any], steps: int) -> None:
    """timm's, on 32 × 32 images of ten classes, in batches of 32."""
    import timm

    labels = torch.arange(_rows(32, steps)) % 10
    images = torch.randn(len(labels), 3, 32, 32) + 0.3 * torch.randn(10, 3, 32, 32)[labels]
    model = _Wrapper(timm.create_model("resnet18", num_classes=10), lambda net, b: F.cross_entropy(net(b[0]), b[1]))
    _fit(model, [images, labels], 32, steps, options)


def distilbert_with_lora(options: dict[str, Any], steps: int) -> None:
    """The full-size model with adapters of rank 8, on up to 24 tokens, in batches of 8."""
    from peft import LoraConfig, get_peft_model
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    rows = _rows(8, steps)
    ids, mask = torch.randint(1000, 2000, (rows, 24)), (torch.arange(24) < torch.randint(8, 25, (rows, 1))).long()
    lora = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    net = get_peft_model(DistilBertForSequenceClassification(DistilBertConfig()), lora)
    model = _Wrapper(net, lambda net, b: net(input_ids=b[0], attention_mask=b[1], labels=b[2]).loss)
    _fit(model, [ids, mask, ids[:, 1] % 2], 8, steps, options)


def fno(options: dict[str, Any], steps: int) -> None:
    """neuraloperator's, with 16 modes and 32 channels on 32 × 32 fields, in batches of 16."""
    from neuralop import LpLoss
    from neuralop.models import FNO

    x = F.avg_pool2d(torch.randn(_rows(16, steps), 1, 34, 34), 3, 1)
    loss = LpLoss(d=2)
    model = _Wrapper(FNO((16, 16), 1, 1, 32), lambda net, batch: loss(net(batch[0]), batch[1]))
    _fit(model, [x, (x * x.roll(2, -1)).tanh() + x.roll(1, -2)], 16, steps, options)
