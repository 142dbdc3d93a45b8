"""Seeded runs whose step keeps state of some kind and size in some place. Each must end with its unwatched weights.

python scripts/kept_state.py [RUNS]
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import array
import contextlib
import dataclasses
import io
import logging
import random
import sys
import tempfile
import threading
import types
import warnings
from collections import defaultdict, deque
from functools import partial

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import lfp_lightning
from lfp_lightning.callbacks import FrequencySpectrum, LFPPrediction, LyapunovExponents

SIZES = [10**power for power in range(1, 7)]
X = torch.linspace(-3, 3, 32)[:, None]


class Store:
    """State of `size` entries. Each call changes one, and gives a number that depends on all calls before it."""

    def __init__(self, size, make, touch):
        self.items, self.touch, self.at = make(size), touch, size - 3

    def __call__(self):
        return float(self.touch(self, self.at))

    def __reduce__(self):
        return tuple, ()  # Lightning drops a hyperparameter that it cannot pickle.


def by_index(store, at):
    store.items[at] += 1
    return store.items[at]


def by_row(store, at):
    row = store.items[at]
    row[0] += 1
    return row[0]


def by_appending(store, at):
    store.items[at].append(at)
    return len(store.items[at])


def by_growing(store, at):
    (store.items.add if isinstance(store.items, set) else store.items.append)(len(store.items))
    return len(store.items) - at


def by_scattering(store, at):
    np.add.at(store.items, [at, at], 1)
    return store.items[at]


def by_cell(store, at):
    store.items.iloc[at, 0] += 1
    return store.items.iloc[at, 0]


def by_slot(store, at):
    store.items.values[at] += 1
    store.items.calls += 1
    return store.items.calls + store.items.values[at]


def by_lock(store, at):
    with store.items.lock:
        store.items.calls += 1
        return store.items.calls


def by_optimizer(store, at):
    weight = store.items.param_groups[0]["params"][0]
    weight.grad = weight.detach() - 1
    store.items.step()
    return weight[at].item()


def by_the_last_link(store, at):
    link = store.items
    while link.next:
        link = link.next
    link.calls += 1
    return link.calls


def chain(size):
    link = None
    for _ in range(round(size**0.5)):
        link = types.SimpleNamespace(next=link, calls=0)
    return link


def counter(size):
    calls = [0] * size

    def count(seen=[]):  # noqa: B006
        nonlocal size
        size, calls[-1] = size + 1, calls[-1] + 1
        seen.append(size)
        return size - len(calls) + calls[-1] + len(seen)

    return count


@dataclasses.dataclass(slots=True)
class Slots:
    values: list
    calls: int = 0


KINDS = {
    "array": (np.zeros, by_index),
    "array, by a row": (lambda size: np.zeros((size, 2)), by_row),
    "array, by add.at": (np.zeros, by_scattering),
    "array, as a tensor": (np.zeros, lambda store, at: torch.from_numpy(store.items).add_(1)[at]),
    "tensor": (torch.zeros, by_index),
    "tensor, as an array": (torch.zeros, lambda store, at: np.add(1, a := store.items.numpy(), out=a)[at]),
    "sparse tensor": (lambda size: torch.ones(size).to_sparse(), lambda store, at: store.items.mul_(1.5)[at]),
    "table": (lambda size: pd.DataFrame({"seen": np.zeros(size)}), by_cell),
    "typed array": (lambda size: array.array("d", bytes(8 * size)), by_index),
    "list": (lambda size: [0] * size, by_index),
    "list of lists": (lambda size: [[0] for _ in range(size)], by_row),
    "dict of lists": (lambda size: {key: [] for key in range(size)}, by_appending),
    "defaultdict": (lambda size: defaultdict(int, dict.fromkeys(range(size // 2), 0)), by_index),
    "set": (lambda size: set(range(size)), by_growing),
    "deque": (lambda size: deque(range(size)), by_growing),
    "slots": (lambda size: Slots([0] * size), by_slot),
    "chain": (chain, by_the_last_link),
    "closure": (counter, lambda store, at: store.items()),
    "lock": (lambda size: types.SimpleNamespace(lock=threading.Lock(), calls=0), by_lock),
    "generator": (np.random.default_rng, lambda store, at: store.items.random(at)[-1]),
    "spawned generator": (np.random.default_rng, lambda store, at: store.items.spawn(1)[0].random()),
    "optimizer": (lambda size: torch.optim.Adam([torch.zeros(size, requires_grad=True)], 0.1), by_optimizer),
}

GLOBAL = types.SimpleNamespace()
OTHER_FILE = types.ModuleType("other_file")


class Registry:
    store = None


class Layer(nn.Linear):
    store = None

    def forward(self, x):
        return super().forward(x) * (1 if self.store is None else scale(self.store))


class Keeper(pl.Callback):
    def hook(self, layer, inputs, output):
        return output * scale(self.store)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.find = nn.Sequential(Layer(1, 8), nn.Tanh(), nn.Linear(8, 1)), None

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]) - batch[1]).square().mean() * (scale(self.find(self)) if self.find else 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.05)


def scale(store):
    return 1 + np.sin(store()).item() / 4


def put(place, store, model, keeper, loader):
    """Keep `store` in that place, and give the function by which the step finds it, if the step is what uses it."""
    match place:
        case "module":
            model.store = store
            return lambda module: module.store
        case "containers":
            model.held = ({"stores": [store]},)
            return lambda module: next(iter(module.held[0].values()))[0]
        case "hyperparameters":
            model.hparams.store = store
            return lambda module: module.hparams.store
        case "closure":
            return lambda _: store
        case "global":
            GLOBAL.store = store
            return lambda _: GLOBAL.store
        case "other file":
            OTHER_FILE.store = store
            return lambda _: OTHER_FILE.store
        case "class":
            Registry.store = store
            return lambda _: Registry.store
        case "layer":
            model.net[0].store = store
        case "hook":
            keeper.store = store
            model.net[0].register_forward_hook(keeper.hook)
        case "callback":
            keeper.store = store
            return lambda module: next(one for one in module.trainer.callbacks if isinstance(one, Keeper)).store
        case "sampler":
            loader.sampler.store = store
            return lambda module: module.trainer.train_dataloader.sampler.store
    return None


ANY_LOOP = ["module", "containers", "hyperparameters", "closure", "global", "other file", "class", "layer", "hook"]
PLACES = [*ANY_LOOP, "callback", "sampler"]


def draw(seed):
    """Kinds and sizes are taken in turn, so that all their pairs come up. Places and loops are drawn."""
    choose, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
    place = choose.choice(PLACES)
    is_plain = place in ANY_LOOP and choose.random() < 0.3
    return kind, SIZES[(seed // len(KINDS) + seed % len(KINDS)) % len(SIZES)], place, is_plain


def train(kind, size, place, is_plain, *, watched):
    """The final weights, and the spectrum if the run is watched."""
    torch.manual_seed(0)
    model, keeper, data = Model(), Keeper(), TensorDataset(X, X.sin())
    loader = DataLoader(data, 16, sampler=RandomSampler(data))
    model.find = put(place, Store(size, *KINDS[kind]), model, keeper, loader)
    if is_plain:
        spectrum = train_by_hand(model, loader, watched)
    else:
        diagnostics = [make(every_n_steps=2) for make in (FrequencySpectrum, LyapunovExponents, LFPPrediction)]
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        callbacks, spectrum = [keeper, *(diagnostics if watched else ())], diagnostics[0]
        pl.Trainer(max_epochs=2, accelerator="cpu", callbacks=callbacks, **quiet).fit(model, loader)
    return nn.utils.parameters_to_vector(model.parameters()).detach(), spectrum


def train_by_hand(model, loader, watched):
    optimizer = model.configure_optimizers()

    def loss(batch):
        return model.training_step(batch, 0)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        watch = partial(
            lfp_lightning.watch, loss=loss, train=loader, optimizer=optimizer, report_path=f"{folder}/r.html"
        )
        with watch(model.net) if watched else contextlib.nullcontext() as watching:
            for batch in [*loader, *loader]:
                optimizer.zero_grad()
                loss(batch).backward()
                optimizer.step()
                if watched:
                    watching.step()
    return watching.diagnostics[0] if watched else None


def fault(seed):
    """What went wrong in that run, or None. Standing down would keep the weights too, so it counts as a fault."""
    (weights, spectrum), (unwatched, _) = (train(*draw(seed), watched=watched) for watched in (True, False))
    if not torch.equal(weights, unwatched):
        return "the weights differ"
    return f"it was not read: {spectrum.failures}" if spectrum.failures or len(spectrum.history) < 2 else None


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    runs, faults = int(sys.argv[1]) if sys.argv[1:] else len(KINDS) * len(SIZES), 0
    for seed in range(runs):
        if found := fault(seed):
            faults += 1
            print(seed, draw(seed), found, flush=True)
    print(f"{runs - faults} of {runs} runs were read and ended with their unwatched weights")
    sys.exit(bool(faults))
