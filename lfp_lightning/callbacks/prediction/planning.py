"""Choosing what to linearise in anyone's module, and proving the choice by a dry run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.prediction.objective import Objective, agree, gradients
from lfp_lightning.callbacks.prediction.precision import is_low_precision, training_context
from lfp_lightning.core import internals
from lfp_lightning.core.errors import NotApplicableError, UsageError, is_out_of_memory
from lfp_lightning.core.kernels import differentiable
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.structures import tensors_in
from lfp_lightning.measure.tangent.attention import with_the_runs_masks
from lfp_lightning.measure.tangent.linearisation import Linearisation, Pass
from lfp_lightning.observing import graph
from lfp_lightning.observing.reading import TermReader
from lfp_lightning.observing.recording import Call
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import Replay, replay
from lfp_lightning.observing.tape import Operation, Site, call_site

NO_TWIN = "Remove LFPPrediction to save its cost; the other diagnostics do not need a twin."


@dataclass(frozen=True)
class Plan:
    """The arguments of a ``Linearisation``, and the operation at which it ends if it is not made of modules."""

    networks: list[str]
    buffers: list[str]
    differentiates: bool
    joins_at: Callable[[Callable], bool] | None = None

    def linearise(self, model: nn.Module) -> Linearisation:
        return Linearisation(model, self.networks, self.buffers, differentiates=self.differentiates)


def check_optimisation(trainer: pl.Trainer) -> None:
    if not trainer.lightning_module.automatic_optimization:
        raise NotApplicableError(f"The prediction cannot follow manual optimisation. {NO_TWIN}")
    if isinstance(trainer.optimizers[0], torch.optim.LBFGS):
        raise NotApplicableError(f"The prediction cannot follow L-BFGS, which takes many losses in a step. {NO_TWIN}")
    if internals.is_mock(trainer.optimizers[0]):
        raise NotApplicableError(f"The module has no optimizer to follow. {NO_TWIN}")


def name_of(network: nn.Module | str, model: nn.Module) -> str:
    for name, module in model.named_modules(remove_duplicate=False):
        if module is network or name == network:
            return name
    children = [name for name, _ in model.named_children()]
    raise UsageError(f"network must be a submodule of the model, or the name of one, such as {children}.")


def plan_twin(trainer: pl.Trainer, objective: Objective, batch: object, network: str | None) -> Plan:
    """The first way of linearising the network, never the loss, that has the network's own gradient at θ₀.

    One that loses a path from the weights to the loss has another.

    Raises:
        NotApplicableError: If there is none.
        UsageError: If the step never calls the ``network`` that the user named.
    """
    model = trainer.lightning_module
    weights = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    changed: list[str] = []

    def step(model: nn.Module, batch: object) -> Tensor | None:
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with training_context(trainer):
            loss = objective(model, batch)
        changed.extend(
            name for name, buffer in model.named_buffers() if not torch.equal(buffer, before.get(name, buffer))
        )
        return loss

    _check_layers(trainer)
    with _training(model), with_the_runs_masks(), differentiable(model):
        run = replay(model, batch, step=step)
        if run.loss is None or not weights:
            raise NotApplicableError(f"The first training step gave no loss, or no weight is trained. {NO_TWIN}")
        plans = list(_plans(model, run, changed, network))
        expected = gradients(run.loss, list(weights.values()))
        del run
        cause = "the loss uses the network's weights or activations in more places than its last output"
        for plan in plans:
            linearisation = plan.linearise(model)
            dry_run = Pass(linearisation, through_tangent=True, joins_at=plan.joins_at)
            try:
                with rehearsal(model, dry_run) as snapshot, dry_run.installed(model, snapshot):
                    with borrowed_randomness(0, trainer.strategy.root_device, snapshot.generators):
                        loss = dry_run.call(partial(step, model), batch)
                    found = gradients(loss, [linearisation.weights[name] for name in weights])
            except (RuntimeError, TypeError, NotImplementedError) as error:
                if is_out_of_memory(error):
                    raise
                cause = f"a layer has no forward-mode derivative ({type(error).__name__}: {str(error).strip()})"
                continue
            if network is not None and not dry_run.joins:
                raise UsageError(f"training_step never calls {network or 'forward'!r}. Leave out network=.")
            check_writes(dry_run)
            if dry_run.joins and agree(found, expected, low_precision=is_low_precision(trainer)):
                return plan
    raise NotApplicableError(f"The network cannot be linearised: {cause}. {NO_TWIN}")


def _check_layers(trainer: pl.Trainer) -> None:
    for name, layer in trainer.lightning_module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm) and trainer.world_size > 1:
            # A twin that failed on one rank would leave the others waiting in that layer, and the run with them.
            raise NotApplicableError(
                f"{name} is a SyncBatchNorm, in which a twin would have to wait for the other ranks. Pass "
                "sync_batchnorm=False to have the prediction."
            )
        drops = isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1
        if drops and torch.backends.cudnn.is_acceptable(next(layer.parameters())):
            raise NotApplicableError(
                f"cuDNN draws the dropout of {name} from a state of its own, so a twin cannot drop the same units. "
                "Set its dropout to 0, or torch.backends.cudnn.enabled = False, to have the prediction."
            )


def check_writes(finished: Pass) -> None:
    if any(isinstance(tensor, nn.Parameter) for tensor in finished.written):
        raise NotApplicableError(f"The training step writes into weights, which a twin cannot follow. {NO_TWIN}")


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    with rehearsal(model, hooks=False), torch.enable_grad():
        for module in model.modules():
            vars(module)["training"] = True
        yield


def _plans(model: nn.Module, run: Replay, buffers: list[str], network: str | None) -> Iterator[Plan]:
    recorder = run.recorder
    make = partial(Plan, buffers=buffers, differentiates=recorder.differentiates)
    if network is not None:
        yield make([network])
        return
    terms = [found for found in TermReader()(run) if found.operation]
    operations = [found.operation for found in terms if found.operation]
    calls = _network_calls(recorder.calls, operations, set(graph.ancestors([run.loss.grad_fn])))  # type: ignore[union-attr]
    # In order of last use.
    networks = list(dict.fromkeys(call.name for call in reversed(calls)))[::-1]
    inside = {id(parameter) for name in networks for parameter in model.get_submodule(name).parameters()}
    # A weight outside the modules may belong to the loss, but not to a prediction or to the network's input.
    feeding = [found.source.tensor.grad_fn for found in terms]
    feeding += [tensor.grad_fn for call in calls for tensor in call.inputs]
    if networks and all(id(weight) in inside for weight in graph.weights(feeding)):
        yield make(networks)
    if len(operations) == 1:
        yield make([], joins_at=partial(_is_operation, operations[0].function, operations[0].site))


def _is_operation(function: Callable, site: Site, func: Callable) -> bool:
    return func is function and call_site() == site


def _network_calls(calls: list[Call], terms: list[Operation], below_loss: set[object]) -> list[Call]:
    """The outermost calls that compute no part of the loss, as a Hugging Face model does when it is given labels."""
    found = []
    for call in calls:
        outputs = [tensor for tensor in tensors_in(call.output) if tensor.grad_fn in below_loss]
        returns_a_loss = any(tensor.ndim == 0 for tensor in outputs) and any(map(Tensor.dim, call.inputs))
        holds_loss = returns_a_loss or any(operation.order in call.span for operation in terms)
        found += _network_calls(call.inner, terms, below_loss) if holds_loss else [call]
    return found
