"""Where the gradient of a real training step goes, and what the layers do on the way."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lfp_lightning.core.calling import device_of
from lfp_lightning.core.internals import unrecorded
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.structures import plain, tensors_in
from lfp_lightning.examination import Flow, Units, Weights
from lfp_lightning.observing import graph
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.recording import StepGuard
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import run_step
from lfp_lightning.observing.tape import Function, calling_module

_FLAT_BEYOND = {"sigmoid": 5.0, "tanh": 2.5}  # where the slope is under 3% of its largest
_ACTIVATIONS = {"relu", "leaky_relu", "prelu", "sin", *_FLAT_BEYOND}
_NAMED, _MOST_VALUES = 3, 1 << 16


@contextmanager
def training(model: nn.Module, mode: Mode, guard: StepGuard | None = None) -> Iterator[None]:
    """A rehearsal in which the step is what it is in the run. Unlike a replay, it keeps no graph that is dropped."""
    with (
        rehearsal(model, guard, hooks=False) as snapshot,
        borrowed_randomness(0, device_of(model), snapshot.generators),
        torch.enable_grad(),
        mode.applied(model),
    ):
        yield


class _Spy(StepGuard):
    """Notes a step's layers, activations, dropout and derivatives. With ``keeps``, it keeps each derivative's graph."""

    def __init__(self, model: nn.Module, *, keeps: bool = False) -> None:
        super().__init__(model)
        self._keeps, self._layer, self._axis = keeps, "", -1
        self._matrices = {id(weight): name for name, weight in model.named_parameters() if weight.ndim > 1}
        self._modules: dict[nn.Module | None, str] = {module: name for name, module in model.named_modules()}
        self.layers: dict[str, bool] = {}  # with whether each is hidden
        self.given: dict[tuple[str, str], list[Tensor]] = {}
        self.dropout: dict[str, float] = {}
        self.drops_graph = self.flat_derivative = False

    def run(self, func: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        name = getattr(func, "__name__", "").strip("_")
        if name == "grad":
            self.drops_graph |= not kwargs.get("create_graph")
            slopes = func(*args, **kwargs | ({"create_graph": True, "retain_graph": True} if self._keeps else {}))
            with unrecorded():
                self.flat_derivative |= not any(slope.any() for slope in tensors_in(slopes))
            return slopes
        if "dropout" in name and kwargs.get("training") and isinstance(rate := kwargs.get("p"), float) and rate:
            self.dropout[self._modules.get(calling_module(), "")] = rate
        elif name in _ACTIVATIONS and self._layer and isinstance(given := args[0] if args else None, Tensor):
            with unrecorded():
                # An equation's right side may be a sine too, of points that have a gradient.
                if given.ndim > 1 and not given.is_complex() and graph.reaches_weights(given.grad_fn):
                    rows = plain(given).detach().movedim(self._axis, -1)
                    rows = rows.flatten(0, -2)[:: max(1, given.numel() // _MOST_VALUES) | 1]
                    self.given.setdefault((self._layer, name), []).append(rows.float().clone())
        elif matrix := next((self._matrices[id(one)] for one in args if id(one) in self._matrices), None):
            self._layer, self._axis = matrix, 1 if name.startswith("conv") else -1
            with unrecorded():
                fed = (one.grad_fn for one in args if isinstance(one, Tensor) and one.grad_fn)
                self.layers[matrix] = any(map(graph.reaches_weights, fed))
        return super().run(func, args, kwargs)

    def units(self) -> Iterator[Units]:
        for (layer, activation), parts in self.given.items():
            rows = torch.cat([part for part in parts if part.shape[1] == parts[0].shape[1]])
            idle = (rows <= 0).all(0) if activation == "relu" else rows.abs() > _FLAT_BEYOND.get(activation, math.inf)
            share, size = float(idle.float().mean()), float(rows.square().mean().sqrt())
            yield Units(layer=layer, activation=activation, is_hidden=self.layers[layer], idle=share, size=size)


def some_of(names: Sequence[str], total: int) -> Weights:
    return Weights(share=len(names) / max(total, 1), names=list(names[:_NAMED]))


def flow(model: nn.Module, batches: Sequence[object], mode: Mode, optimised: Collection[int] | None) -> Flow:
    """Where these batches' gradient goes. ``optimised`` has the ``id`` of each weight in an optimizer, if known."""
    spy, names = _Spy(model), dict[Tensor, str]((weight, name) for name, weight in model.named_parameters())
    losses, sizes, not_finite = _gradients(model, batches, mode, spy)
    if spy.drops_graph:  # That does no harm where the derivative is only used as data, as in adversarial training.
        with_graph = _gradients(model, batches, mode, _Spy(model, keeps=True))[1]
        spy.drops_graph = not math.isclose(sum(with_graph.values()), sum(sizes.values()), rel_tol=1e-4)
    evaluating = _Spy(model)
    # A dropout layer follows its own flag. Only a call in some other module may have been left without one.
    if any(type(model.get_submodule(name)).__module__ != nn.Dropout.__module__ for name in spy.dropout):
        with training(model, Mode(), evaluating):
            run_step(model, batches[0])
    trainable = [weight for weight in names if weight.requires_grad]
    ends = [model.get_parameter(name) for name in spy.layers]
    ends = [weight for weight in ends if weight in sizes]
    left_out = [weight for weight in sizes if optimised is not None and id(weight) not in optimised]
    return Flow(
        loss=sum(losses) / len(losses) if losses else 0.0,
        frozen=some_of([name for weight, name in names.items() if not weight.requires_grad], len(names)),
        unreached=some_of([names[weight] for weight in trainable if weight not in sizes], len(trainable)),
        flat=some_of([names.get(weight, "") for weight, size in sizes.items() if not size], len(sizes)),
        left_out=some_of([names.get(weight, "") for weight in left_out], len(sizes)),
        fading=sizes[ends[0]] / sizes[ends[-1]] if ends and sizes[ends[-1]] else 1.0,
        not_finite=not_finite,
        drops_graph=spy.drops_graph,
        flat_derivative=spy.flat_derivative,
        units=list(spy.units()),
        layers=list(spy.layers),
        dropout=spy.dropout,
        drops_in_eval=list(evaluating.dropout),
    )


def _gradients(
    model: nn.Module, batches: Sequence[object], mode: Mode, spy: _Spy
) -> tuple[list[float], dict[Tensor, float], str | None]:
    """Each batch's loss, the gradient's size for each weight in their graphs, and the operation that spoils it."""
    losses, sizes, culprit = [], dict[Tensor, float](), None
    with training(model, mode, spy):
        for batch in batches:
            if (loss := run_step(model, batch)) is None:
                continue
            with unrecorded():
                losses.append(float(loss.detach().sum()))
                if not (weights := list(graph.weights([loss.grad_fn]))):
                    continue
                differentiate = partial(torch.autograd.grad, loss.sum(), weights, None, True, materialize_grads=True)
                norms = torch.stack([_norm(pull) for pull in differentiate()]).tolist()
                sizes |= {weight: sizes.get(weight, 0.0) + norm for weight, norm in zip(weights, norms, strict=True)}
                if math.isfinite(losses[-1]) and any(map(math.isnan, norms)):
                    culprit = culprit or _first_not_finite(loss, differentiate)
    return losses, sizes, culprit


def _norm(gradient: Tensor) -> Tensor:
    return (gradient.coalesce().values() if gradient.is_sparse else gradient).norm().float()


def _first_not_finite(loss: Tensor, differentiate: Function) -> str | None:
    spoiled: list[str] = []

    def check(node: Node, made: Sequence[Tensor | None], _: object) -> None:
        if not all(one is None or one.isfinite().all() for one in made):
            spoiled.append(re.sub(r"Backward\d*", "", node.name()).lower())

    nodes = [node for node in graph.ancestors([loss.grad_fn]) if not hasattr(node, "variable")]
    handles = [node.register_hook(partial(check, node)) for node in nodes]
    try:
        differentiate()
    finally:
        for handle in handles:
            handle.remove()
    return next(iter(spoiled), None)
