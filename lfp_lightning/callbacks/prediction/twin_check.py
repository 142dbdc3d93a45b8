"""Finding what to linearise in anyone's module, and refusing a run that a twin could not follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.engine.silent_copy import silent_copy
from lfp_lightning.callbacks.prediction.objective import Objective, agree, gradients
from lfp_lightning.callbacks.prediction.twin import is_low_precision, training_context
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.measure.tangent.linearisation import Linearisation, outermost_calls

_REMEDY = "Put the whole network in one submodule, and name it with network=; or pass loss=lambda output, y: ..."


def check_optimisation(trainer: pl.Trainer) -> None:
    reason = None
    if not trainer.lightning_module.automatic_optimization:
        reason = "the module uses manual optimisation"
    elif isinstance(trainer.optimizers[0], torch.optim.LBFGS):
        reason = "L-BFGS evaluates the loss many times in each step"
    elif type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
        reason = "the module has no optimizer"
    if reason:
        raise ValueError(
            f"LFPPrediction cannot follow this run, because {reason}. Remove it; the other diagnostics still work."
        )


def name_of(network: nn.Module | str, model: nn.Module) -> str:
    for name, module in model.named_modules():
        if module is network or name == network:
            return name
    children = [name for name, _ in model.named_children()]
    raise ValueError(f"network must be a submodule of the model, or the name of one, such as {children}.")


def networks_to_linearise(trainer: pl.Trainer, objective: Objective, batch: Any, network: str | None) -> list[str]:
    """The submodules that make up the network, in order of use, proved by a dry run on ``batch``.

    At θ₀ a true linearisation has the network's own gradient. One that loses a path to the loss does not.
    """
    clone = _training_copy(trainer)
    with _dry_run(trainer, "run training_step on a copy of the module"), differentiable(clone):
        with outermost_calls(clone) as calls, training_context(trainer):
            loss = objective(clone, batch)
        # In order of last use. A loss function with parameters of its own, such as a frozen critic, is no part of it.
        trained = [name for name, _ in reversed(calls) if _trainable(clone.get_submodule(name))]
        networks = [network] if network is not None else list(dict.fromkeys(trained))[::-1]
        outside = _feeding_from_outside(clone, networks, [x for name, xs in calls if name in networks for x in xs])
        expected = gradients(loss, clone)
    if not networks:
        raise ValueError(f"training_step calls no module with trainable parameters, so there is no network. {_REMEDY}")
    if outside and network is None:
        raise ValueError(f"{', '.join(outside)} shape the network's input without being part of a module. {_REMEDY}")

    linearisation = Linearisation(_training_copy(trainer), networks, through_tangent=True)
    with _dry_run(trainer, "take a forward-mode derivative of the network"), linearisation.running():
        with training_context(trainer):
            loss = objective(linearisation.root, batch)
        found = gradients(loss, linearisation.root)
    if not linearisation.calls:
        raise ValueError(
            f"training_step never calls {networks[-1] or 'forward'!r}, so the gap would be a false zero. {_REMEDY}"
        )
    if not agree(found, expected, low_precision=is_low_precision(trainer)):
        raise ValueError(
            f"Linearising {networks} as one network gives another first gradient than the module's own: the loss "
            f"uses more than the last one's output. {_REMEDY}"
        )
    return networks


def _training_copy(trainer: pl.Trainer) -> nn.Module:
    clone = silent_copy(trainer.lightning_module)
    for module in clone.modules():
        module.training = True
    return clone


@contextmanager
def _dry_run(trainer: pl.Trainer, action: str) -> Iterator[None]:
    try:
        with torch.enable_grad(), borrowed_randomness(0, trainer.strategy.root_device):
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"LFPPrediction could not {action} ({type(error).__name__}: {error}). "
            "Pass loss=lambda output, y: ... if the step is at fault, or remove this callback."
        ) from error


def _trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _feeding_from_outside(model: nn.Module, networks: list[str], inputs: list[Tensor]) -> list[str]:
    """Parameters that reach the networks' inputs directly. The twin would not be linear in those."""
    inside = {id(parameter) for name in networks for parameter in model.get_submodule(name).parameters()}
    others = {name: p for name, p in model.named_parameters() if p.requires_grad and id(p) not in inside}
    sums = [x.sum() for x in inputs if x.requires_grad]
    if not others or not sums:
        return []
    reached = torch.autograd.grad(sums, list(others.values()), allow_unused=True, retain_graph=True)
    return [name for name, gradient in zip(others, reached, strict=True) if gradient is not None]
