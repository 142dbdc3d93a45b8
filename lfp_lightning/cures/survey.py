"""What one look at an untrained module shows: its layers, its loss, and how to measure it on held-out data."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from lfp_lightning.callbacks.lightning.trainer_loop import TrainerLoop
from lfp_lightning.core.batches import batch_size_of, count_rows, is_stream, sample_batches
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.structures import tensors_in
from lfp_lightning.cures.cure import parameter_groups
from lfp_lightning.cures.held_out import Score, Yardstick, yardstick_for
from lfp_lightning.cures.layers import Layers, layers_of
from lfp_lightning.cures.plain import users_module
from lfp_lightning.measure import rescale_to_exponent
from lfp_lightning.observing.modes import Mode, trained_mode
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.script import Script
from lfp_lightning.watching.conditions import guarded

_ROWS, _MOST_BATCHES = 256, 8  # of the training data, for its statistics
_DEEP = 6  # layers, from which order and chaos matter


@dataclass
class Survey:
    """The facts that decide which cures apply.

    Attributes:
        first_error: The yardstick before training.
        steps: Those that the Trainer plans, or 0 if only the clock limits it.
        shares: Each term's share of the first loss.
        differentiates: Whether the step takes derivatives of the network, as a PINN's does.
        gain: The tensors and the factor that bring the top Lyapunov exponent to zero.
    """

    yardstick: Yardstick
    first_error: float
    steps: int
    rate: float
    weight_decay: float | None
    takes_lbfgs: bool
    layers: Layers = field(default_factory=Layers)
    shares: dict[str, float] = field(default_factory=dict)
    differentiates: bool = False
    gain: tuple[list[str], float] | None = None


def survey_of(loop: TrainerLoop, first_batch: object, val: object, score: Score | None) -> Survey:
    """The ``Survey`` of a Trainer's module, just before its first step."""
    trainer, model, loader = loop.trainer, loop.model, loop.loader("train")
    running, steps, groups = Mode.of(model), loop.planned_steps() or 0, list(parameter_groups(trainer))
    with guarded(loop), loop.precision():
        observation, batches = None, [first_batch]
        with suppress(NotApplicableError):  # The rate and the length can be tried on any module.
            script = Script(trained_mode(model, first_batch, running))
            observation = Observation(model, batches, script)
            if count_rows(loader) and not is_stream(loader):
                batches = loop.transfer(sample_batches(loader, _ROWS, mixed=True)[:_MOST_BATCHES])
                observation = Observation(model, batches, script)
        rows = steps * (observation.rows // len(observation.batches) if observation else 1)
        yardstick = Yardstick("score", []) if score else yardstick_for(loop, val, observation, rows)
        try:
            first_error = yardstick.reader(loop, score)().error
        except FloatingPointError:
            first_error = math.inf  # The diagnosis will say why.
        except Exception as error:
            if score is None or isinstance(error, UsageError):
                raise
            raise UsageError(f"score failed on the untrained module ({type(error).__name__}: {error}).") from error
        survey = Survey(
            yardstick,
            first_error,
            steps,
            max((float(group["lr"]) for group in groups), default=0.0),
            max((group["weight_decay"] for group in groups if "weight_decay" in group), default=None),
            model.automatic_optimization and trainer.accumulate_grad_batches == 1 and _is_whole(loop, first_batch),
        )
        if observation is not None:
            survey.shares, survey.differentiates = observation.shares, observation.differentiates
            with suppress(NotApplicableError):
                survey.layers = layers_of(model, observation)
            survey.gain = _gain(model, observation)
    return survey


def _is_whole(loop: TrainerLoop, batch: object) -> bool:
    """Whether every batch holds all the points."""
    loader, tensors = loop.loader("train"), tensors_in(batch)
    if loop.trainer.num_training_batches == 1 or (tensors and tensors[0].shape[:1] == (count_rows(loader),)):
        return True
    if batch_size_of(loader) != 1 or is_stream(loader) or not tensors:
        return False
    one, *others = (tensors_in(batch) for batch in sample_batches(loader, 3))
    return all(len(one) == len(other) and all(map(torch.equal, one, other)) for other in others)


def _gain(model: nn.Module, observation: Observation) -> tuple[list[str], float] | None:
    """``Survey.gain``, for a deep stack that nothing normalises. ``guarded`` puts the weights back."""
    module, call = users_module(model), observation.call
    matrices = {name: weight for name, weight in module.named_parameters() if weight.ndim > 1}
    if call is None or len(matrices) < _DEEP or any("Norm" in type(part).__name__ for part in module.modules()):
        return None
    before = {name: weight.clone() for name, weight in matrices.items()}
    try:
        factor = rescale_to_exponent(model.get_submodule(call.first[0]), call.x[:16], tolerance=0.02)
    except Exception:  # It takes more than a tensor, or no factor will do.
        return None
    return [name for name, weight in matrices.items() if not torch.equal(weight, before[name])], float(f"{factor:.3g}")
