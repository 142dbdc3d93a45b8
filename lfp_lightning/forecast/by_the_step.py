"""The network, its points and its loss as a module's ``training_step`` has them, for a module with no ``forward``."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from lfp_lightning.core.batches import count_rows, sample_batches
from lfp_lightning.core.calling import Forward, like_model, overrides
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.structures import map_tensors
from lfp_lightning.core.untouched import untouched
from lfp_lightning.forecast.inputs import Loss, TrainingSet, is_pair, training_set, training_source
from lfp_lightning.observing.modes import Mode, trained_mode
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.replaying import has_training_step
from lfp_lightning.observing.script import Script


class Stepped(NamedTuple):
    """A training step's network, points and loss. ``loss`` is None where it is none that a forecast knows."""

    forward: Forward
    points: TrainingSet
    loss: Loss | None


@torch.no_grad()
def by_the_step(model: nn.Module, data: object, size: int) -> Stepped | None:
    """The network, at most ``size`` points and the loss, read from the module's ``training_step``.

    None if the module has a ``forward``, or if its step does not compare the network's output with a target.
    """
    if overrides(model, "forward") or not has_training_step(model):
        return None
    source, batch_size = training_source(data)
    given = training_set(source, size, None) if is_pair(source) else None
    drawn = sample_batches(source, size, whole=True) if given is None else [[given.x, given.y]]
    batches, running = [map_tensors(lambda tensor: like_model(tensor, model), one) for one in drawn], Mode.of(model)
    try:
        with untouched(model):
            # A kernel is of single inputs, so BatchNorm keeps its running statistics.
            mode = trained_mode(model, batches[0], running)
            observation = Observation(model, batches, Script(Mode(mode.training)))
            look = observation.look(model)
    except NotApplicableError:
        return None
    if observation.call is None or observation.y is None or not observation.reads_the_output:
        return None
    x, call, term = observation.cut(size), observation.call, look.terms[0]
    if call.step is not None:
        call = replace(call, step=partial(_own_step, call.step))
    squared = float((term.prediction - term.target).square().mean()) if term.link == "identity" else math.nan
    known: dict[Loss, float] = {"mse": squared, "half_squared": squared * term.prediction[0].numel() / 2}
    loss = next((name for name, value in known.items() if math.isclose(value, look.loss, rel_tol=1e-4)), None)
    points = TrainingSet(x.cpu(), observation.y.cpu(), given.total if given else count_rows(source), batch_size)
    return Stepped(
        lambda network, rows: call.bound(rows)(network, rows),
        points,
        "cross_entropy" if term.link != "identity" else loss,
    )


def _own_step(step: Callable[[nn.Module], object], model: nn.Module) -> object:
    """Run ``step`` with the ``training_step`` of the model's class.

    A pilot lends the model a step that calls the network, so that call must go through the class's own.
    """
    if hasattr(type(model), "training_step"):
        vars(model).pop("training_step", None)  # The rehearsal that this runs in puts it back.
    return step(model)
