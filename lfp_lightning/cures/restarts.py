"""The built-in cures that act from a run's first step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lfp_lightning.callbacks.lightning.trainer_loop import TrainerLoop
from lfp_lightning.cures.cure import Cure, multiply, parameter_groups, times
from lfp_lightning.cures.plain import users_module
from lfp_lightning.observing.modes import Mode, trained_mode
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.reading import TermReader, shares
from lfp_lightning.observing.script import Script
from lfp_lightning.watching.conditions import guarded

_GROUP_RATES = {"lr", "initial_lr", "max_lr", "min_lr"}
_SCHEDULER_RATES = {"base_lrs", "max_lrs", "min_lrs", "eta_min", "base_values"}  # the last is timm's


@dataclass(eq=False, repr=False)
class ScaleRate(Cure):
    """Multiplies every learning rate by ``factor``, with its whole schedule."""

    factor: float

    def __post_init__(self) -> None:
        self.name, self.change = f"rate {times(self.factor)}", f"{multiply('the learning rate', self.factor)}."

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for group in parameter_groups(trainer):
            group.update({key: group[key] * self.factor for key in group.keys() & _GROUP_RATES})
        self._scale([config.scheduler for config in trainer.lr_scheduler_configs])

    def _scale(self, schedulers: list[object]) -> None:
        for state in map(vars, schedulers):
            for key, value in state.items():
                if key in _SCHEDULER_RATES:
                    state[key] = (
                        [one * self.factor for one in value] if isinstance(value, list) else value * self.factor
                    )
                elif isinstance(value, list | tuple):  # A sequence or a chain holds others.
                    self._scale([one for one in value if hasattr(one, "last_epoch")])


@dataclass(eq=False, repr=False)
class HoldRate(Cure):
    """Keeps the learning rate where its schedule would start it, or at ``rate``."""

    rate: float | None = None

    def __post_init__(self) -> None:
        self.name = "no schedule"
        self.change = f"Remove the scheduler{f', and hold the learning rate at {self.rate:.2g}' if self.rate else ''}."

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._rates = [self.rate or group.get("initial_lr", group["lr"]) for group in parameter_groups(trainer)]

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        for group, rate in zip(parameter_groups(trainer), self._rates, strict=False):
            group["lr"] = rate


@dataclass(eq=False, repr=False)
class SetWeightDecay(Cure):
    """Multiplies the weight decay by ``factor``, and adds ``added`` to it, decoupled as AdamW's is."""

    factor: float = 0.0
    added: float = 0.0

    def __post_init__(self) -> None:
        if self.added:
            self.name = f"weight decay {self.added:g}"
            self.change = f"Set weight_decay to {self.added:g}, with AdamW in the place of Adam."
        elif self.factor:
            self.name, self.change = f"weight decay {times(self.factor)}", f"{multiply('weight_decay', self.factor)}."
        else:
            self.name, self.change = "no weight decay", "Set weight_decay to 0."

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for group in (group for group in parameter_groups(trainer) if "weight_decay" in group):
            group["weight_decay"] = group["weight_decay"] * self.factor + self.added
            if self.added and "decoupled_weight_decay" in group:
                group["decoupled_weight_decay"] = True


@dataclass(eq=False, repr=False)
class ScaleWeights(Cure):
    """Multiplies the first values of the tensors named ``weights`` by ``factor``. ``what`` they are names the cure."""

    weights: list[str]
    factor: float
    what: str = "first layer"

    def __post_init__(self) -> None:
        listed = " and ".join(self.weights) if len(self.weights) < 3 else f"{self.weights[0]}, …, {self.weights[-1]}"
        self.name = f"{self.what} {times(self.factor)}"
        self.change = f"{multiply(listed, self.factor)} before training."

    @torch.no_grad()
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        module = users_module(pl_module)
        restored = module.state_dict() if trainer.ckpt_path else {}
        for name in self.weights:
            if name not in restored:
                reduce(getattr, name.split("."), module).mul_(self.factor)  # type: ignore[operator]


@dataclass(init=False, eq=False, repr=False)
class ZeroGradients(Cure):
    """Clears the gradients before each batch, for a module that optimises by hand and forgets to."""

    def __init__(self) -> None:
        self.name, self.change = "zeroed gradients", "Call zero_grad() before each backward()."

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: object) -> None:
        pl_module.zero_grad()


def _without_last_axis(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.squeeze(-1)


@dataclass(eq=False, repr=False)
class Repair(Cure):
    """Mends a fault of construction in ``layers``. All but a new initialisation stays in the trained module."""

    how: Literal[
        "no last activation",
        "sigmoid output",
        "squeezed output",
        "less dropout",
        "default initialisation",
        "SiLU activations",
    ]
    layers: list[str]

    def __post_init__(self) -> None:
        self.name, named = self.how, ", ".join(self.layers)
        self.change = {
            "no last activation": f"Remove the activation {named}.",
            "sigmoid output": f"Use nn.Sigmoid in the place of {named}.",
            "squeezed output": f"Apply squeeze(-1) to the output of {named}.",
            "less dropout": f"Divide p by 3 in {named}.",
            "default initialisation": "Leave each layer's weights as torch initialises them.",
            "SiLU activations": f"Use nn.SiLU in the place of {named}.",
        }[self.how]

    def edit(self, module: nn.Module) -> None:  # type: ignore[override]
        for name in self.layers:
            layer = module.get_submodule(name)
            if self.how == "no last activation":
                module.set_submodule(name, nn.Identity())
            elif self.how == "SiLU activations":
                module.set_submodule(name, nn.SiLU())
            elif self.how == "sigmoid output":
                module.set_submodule(name, nn.Sigmoid())
            elif self.how == "squeezed output":
                layer.register_forward_hook(_without_last_axis)
            elif self.how == "less dropout":
                vars(layer)["p"] /= 3
            else:
                layer.reset_parameters()  # type: ignore[operator]


Path = list[tuple[int, str]]  # from a loss down its graph: each node's place among its parent's inputs, and its name


@dataclass(eq=False, repr=False)
class WeighTerm(Cure):
    """Multiplies the gradient of the loss's ``term`` by ``factor``. The loss that the module logs keeps its weights."""

    term: str
    factor: float

    def __post_init__(self) -> None:
        self.name = f'"{self.term}" {times(self.factor)}'
        self.change = multiply(f'the weight of the term "{self.term}" in the loss', self.factor) + "."
        self._paths: list[Path] = []

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: object, _: int) -> None:
        """Find where the term lies in the graph, by one replay, so that real steps need not be recorded."""
        if self._paths:
            return
        running = Mode.of(pl_module)
        with guarded(TrainerLoop(trainer)):
            observation = Observation(pl_module, [batch], Script(trained_mode(pl_module, batch, running)))
            found = TermReader()(run := observation.script.replay(pl_module, batch))
            sizes, wanted = shares(run, found)[0], observation.shares[self.term]
            term = min(found, key=lambda one: abs(sizes[one.key] - wanted))
            assert run.loss is not None
            self._paths = [_path(run.loss.grad_fn, part.tensor.grad_fn) for part in dict.fromkeys(term.parts)]

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        for path in self._paths:
            node = loss.grad_fn
            # Lightning has divided the loss by the number of accumulated batches.
            for place, name in [(0, "")] * pl_module.automatic_optimization + path:
                if node is None or (node := node.next_functions[place][0]) is None or name not in ("", node.name()):
                    raise RuntimeError(f'The loss changes its form, so its term "{self.term}" cannot be followed.')
            assert node is not None
            node.register_prehook(lambda gradients: tuple(g if g is None else g * self.factor for g in gradients))


def _path(top: Node | None, wanted: Node | None) -> Path:
    def inputs(node: Node) -> Iterator[tuple[int, Node]]:
        return ((place, below) for place, (below, _) in enumerate(node.next_functions) if below is not None)

    assert top is not None and wanted is not None
    paths: dict[Node, Path] = {top: []}
    for node in (waiting := [top]):
        for place, below in inputs(node):
            if below not in paths:
                paths[below] = [*paths[node], (place, below.name())]
                waiting.append(below)
    # A summand that was added to in place is known to us by a copy.
    return paths[wanted if wanted in paths else next(inputs(wanted))[1]]
