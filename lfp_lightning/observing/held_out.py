"""Observing held-out data as ``validation_step`` does, or by the training step where that is fair."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from lfp_lightning.core.calling import overrides
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.internals import trainer_of
from lfp_lightning.observing.modes import Mode
from lfp_lightning.observing.naming import named_scalars
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.reading import TermReader
from lfp_lightning.observing.replaying import Replay, stepping
from lfp_lightning.observing.script import Script
from lfp_lightning.observing.term import Term, join

_MOST_UNNAMED = 8  # of a step's last numbers that are tried as its loss
_MOST_SHARED = 0.9  # of the held-out rows that may be among the training probe's, as with inputs of few values


class NotHeldOutError(NotApplicableError):
    """Raised when the validation batches can only be read as the training set once more."""


def observe_held_out(model: nn.Module, batches: Sequence[object], training: Observation | None) -> Observation:
    """What ``validation_step`` makes of ``batches``. If it computes no loss, what the training step makes of them.

    Raises:
        NotHeldOutError: If that would be a second look at the elements of ``training``.
    """
    with suppress(NotApplicableError):
        if (script := validation_script(model, batches[0], training)) is not None:
            return Observation(model, batches, script)
    flags = () if training is None else training.script.mode.training
    stand_in = Observation(model, batches, Script(Mode(flags)))
    if training is not None and overrides(model, "validation_step") and _repeats(stand_in, training):
        raise NotHeldOutError(
            "No loss was found in validation_step, and on the validation batches the training step compares the "
            "training set's own elements. Return or log a loss in validation_step."
        )
    return stand_in


def validation_script(model: nn.Module, batch: object, training: Observation | None) -> Script | None:
    """The way to replay ``validation_step``, if one of its numbers compares what the training step compares."""
    trainer = trainer_of(model)
    stage = "test" if trainer is not None and trainer.state.fn == "test" else "validation"
    if not overrides(model, f"{stage}_step"):
        return None
    blank = Script(_mode_after(model, f"on_{stage}_model_eval"), f"{stage}_step")
    return _with_a_loss(blank, model, batch, training) or _with_a_loss(
        replace(blank, insists=True), model, batch, training
    )


def _with_a_loss(blank: Script, model: nn.Module, batch: object, training: Observation | None) -> Script | None:
    run, main = blank.replay(model, batch), training.main if training else None
    for name in _likely_losses(run):
        script = replace(blank, loss=name)
        if (tried := script.with_loss(run)).tail is None or tried.tail.loss.tensor.numel() != 1:
            continue
        is_loss = name is None or "loss" in str(name).lower()
        terms = [one.term for one in TermReader()(tried)]
        if is_loss if main is None else any(_alike(term, main) for term in terms):
            return script
    return None


def _mode_after(model: nn.Module, hook: str) -> Mode:
    """The mode that ``hook`` leaves the module in: eval mode, unless it overrides that to keep parts in training."""
    if not overrides(model, hook):
        return Mode()
    with stepping(model, None, 0):
        getattr(model, hook)()
        return Mode.of(model)


def _likely_losses(run: Replay) -> Iterator[str | int | None]:
    """What the step returns; what it calls a loss, the whole before its parts; what else it names; its last numbers."""
    yield None
    named = named_scalars(run)
    orders = {name: value.operation.order if value.operation else 0 for name, value in named.items()}
    yield from sorted(named, key=lambda name: ("loss" not in name.lower(), -orders[name]))
    yield from range(min(_MOST_UNNAMED, len(run.recorder.tape.scalars())))


def _alike(one: Term, other: Term) -> bool:
    """Whether two errors can be set side by side. A PINN's residual cannot be with its distance from a solution."""
    return (one.is_residual, one.has_labels or one.link == "softmax") == (
        other.is_residual,
        other.has_labels or other.link == "softmax",
    )


def _repeats(held_out: Observation, training: Observation) -> bool:
    mine, theirs = (one.first_seen for one in (held_out, training))
    if not mine or not theirs:
        return held_out.first_loss == training.first_loss
    rows, known = (_rows(join([replace(term, prediction=term.target) for term in terms])) for terms in (mine, theirs))
    if rows.shape[1] != known.shape[1]:
        return False
    if mine[0].inputs is None:  # Labels alone do not tell rows apart, but their sequence does.
        return torch.equal(rows, known)
    numbers = torch.cat([rows, known]).unique(dim=0, return_inverse=True)[1]
    return bool(torch.isin(numbers[: len(rows)], numbers[len(rows) :]).float().mean() > _MOST_SHARED)


def _rows(term: Term) -> Tensor:
    """A few random sums over each row's input, target and mask."""
    parts = [term.target, *([] if term.inputs is None else [term.inputs]), *([] if term.mask is None else [term.mask])]
    rows = torch.cat([part.reshape(len(part), -1).real.float().cpu().nan_to_num() for part in parts], dim=1)
    weights = torch.rand(rows.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.stack([(rows * weights).sum(1), (rows * weights.flip(0).square()).sum(1)], dim=1)
