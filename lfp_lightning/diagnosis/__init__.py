"""A run's causes, from its spectra and their examinations. To add one, write its function and list it here."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lfp_lightning.diagnosis import data_faults as data
from lfp_lightning.diagnosis import generalisation, losses, optimisation, progress
from lfp_lightning.diagnosis import gradient_faults as gradient
from lfp_lightning.diagnosis import loss_faults as loss
from lfp_lightning.diagnosis import network_faults as network
from lfp_lightning.diagnosis.case import FEWEST_STEPS, Case
from lfp_lightning.diagnosis.curve import Curve
from lfp_lightning.diagnosis.evidence import Evidence
from lfp_lightning.diagnosis.gathering import gather
from lfp_lightning.diagnosis.losses import Losses
from lfp_lightning.diagnosis.remedies import worth_trying
from lfp_lightning.diagnosis.verdict import either, undecided, with_its_doubt
from lfp_lightning.examination import Remedy
from lfp_lightning.finding import Finding, stored_finding
from lfp_lightning.record import Record

# Mistakes in the program. Each stands on its own measurement, so all that are found are told.
_MISTAKES: tuple[Callable[[Case], Finding | None], ...] = (
    data.not_finite,
    loss.loss_shapes,
    loss.wrong_axis,
    loss.output_range,
    loss.wrong_loss,
    loss.double_activation,
    data.bad_targets,
    loss.singular_loss,
    gradient.cut_graph,
    gradient.flat_derivative,
    gradient.free_constant,
    gradient.left_out,
    gradient.no_update,
    gradient.stale_gradients,
    data.labels_misaligned,
    data.data_shift,
    data.other_grid,
    loss.mixed_rows,
    network.dropout_in_eval,
    network.no_nonlinearity,
    optimisation.rate_vanished,
    data.unshuffled,
    data.unscaled,
    network.bad_initialisation,
    optimisation.decay_dominates,
    network.too_much_dropout,
    network.unseen_inputs,
    network.bottleneck,
)
# These spoil the curves, or another rate makes up for them, so what else shows beside one is taken for its symptom.
_HAVE_SYMPTOMS = {"unscaled", "bad_initialisation", "stale_gradients", "unshuffled", "rate_vanished", "decay_dominates"}
_HAVE_SYMPTOMS |= {"data_shift", "labels_misaligned", "bad_targets", "bad_inputs", "no_gradient", "unstable"}
_HAVE_SYMPTOMS |= {"output_range", "singular_loss", "loss_shapes", "no_update"}
# Settings that only a trial proves wrong. Each can make up for the others, so the best is told.
_SETTINGS = (optimisation.rate_too_high, optimisation.rate_too_low, progress.scale_too_low)
# What the curves point to, each with the kind of case that it needs. One fault shows as several, so the first is told.
_SIGNS: tuple[tuple[Any, Callable[[Any], Finding | None]], ...] = (
    (Case, gradient.zero_gradient),
    (Case, optimisation.unstable),
    (Losses, losses.bottomless),
    (Case, gradient.idle_units),
    (Case, gradient.fading_gradient),
    (Evidence | Losses, optimisation.not_learning),
    (Evidence, optimisation.collapsed),
    (Evidence, optimisation.term_imbalance),
    (Evidence, generalisation.lagging_statistics),
    (Case, network.trained_in_eval),
    (Evidence, generalisation.too_rough),
    (Case, data.no_signal),
    (Evidence, generalisation.overfitting),
    (Losses, losses.overfitting),
    (Evidence, generalisation.healthy),
    (Case, loss.classes_as_values),
    (Case, gradient.frozen),
    (Evidence, progress.misses_a_cycle),  # A narrow layer may be one branch of several, and lose no single cycle.
    (Case, network.too_small),
    (Evidence, progress.too_smooth),
    (Evidence, optimisation.ignores_input),
    (Evidence, progress.still_learning),
    (Losses, losses.still_learning),
)
_OF_ONE_READING = (generalisation.too_rough, generalisation.overfitting, generalisation.healthy)
_STATES = ("healthy", "still_learning", None)
_FEWEST_READINGS = 4


def causes(records: Sequence[Record]) -> list[Finding]:
    """All that the run's diagnosis names, the one to mend first on top. A plugin's findings with a ``diagnosis`` count.

    The first is keyed ``NAME/diagnosis``, under the training spectrum's name, and the others ``NAME/diagnosis_2`` and
    so on. There are none if no spectrum was read.
    """
    if (case := gather(records)) is None:
        return []
    found = [*_mistakes(case), *_of_plugins(records)]
    if not _explain_the_rest(found):
        tried = filter(None, (cause(case) for cause in _SETTINGS))
        found += sorted(tried, key=partial(_trial_loss, case))[:1]
    sign = None if _explain_the_rest(found) else _sign(case)
    # Beside a proved cause a mere sign is no news, and nor is a state beside any cause.
    if sign and (not found or (sign.diagnosis not in _STATES and _is_proved(sign) >= any(map(_is_proved, found)))):
        found.append(sign)
    named: dict[object, Finding] = {}
    for one in sorted(found, key=_is_proved, reverse=True):
        one = with_its_doubt(one, case, leads=not named)
        own = replace(one, key=f"diagnosis_{len(named) + 1}", details={}) if named else replace(one, key="diagnosis")
        named.setdefault(one.diagnosis, own.under(case.record.name))
    return list(named.values())


def diagnose(records: Sequence[Record]) -> Finding | None:
    """The run's verdict, which is the first of its :func:`causes`."""
    return next(iter(causes(records)), None)


def faults_of_set_up(records: Sequence[Record]) -> list[Finding]:
    """Those that show before any training."""
    return [] if (case := gather(records)) is None else list(_mistakes(case))


def remedies(records: Sequence[Record]) -> list[Remedy]:
    """The trials that could prove a cause of this run."""
    case = gather(records)
    return [] if case is None or case.record.context.get("several_optimizers") else list(worth_trying(case))


def _mistakes(case: Case) -> Iterator[Finding]:
    return filter(None, (cause(case) for cause in _MISTAKES))


def _of_plugins(records: Sequence[Record]) -> Iterator[Finding]:
    for found in (stored_finding(one) for record in records for one in record.context.get("findings", ())):
        if found.diagnosis:
            yield replace(found, value=found.diagnosis, certainty=found.certainty or "suspected")


def _is_proved(found: Finding) -> bool:
    return found.certainty == "proved"


def _explain_the_rest(found: Sequence[Finding]) -> bool:
    return any(_is_proved(one) and one.diagnosis in _HAVE_SYMPTOMS for one in found)


def _trial_loss(case: Case, found: Finding) -> float:
    change = found.change
    trials = case.trials(change.kind) if change else []
    return next((one["loss"] for one in trials if change and one["remedy"]["factor"] == change.factor), math.inf)


def _sign(case: Case) -> Finding | None:
    """The first that the readings show, or else why they show none."""
    if case.has_diverged or not isinstance(case, Evidence | Losses):
        return loss.sudden_nan(case) or optimisation.unstable(case)
    curve: Curve = case.train.error if isinstance(case, Evidence) else case.train
    said = f"The network has {case.scores()}" if isinstance(case, Evidence) else f"So far {case.scores()}"
    if len(curve.steps) == 1 and isinstance(case, Evidence):
        if found := next(filter(None, (cause(case) for cause in _OF_ONE_READING)), None):
            return found
        # The readings of a run that trains hold its rate, or its examination does.
        if not curve.steps[0] and case.rate["value"] is not None:
            return undecided(f"{said}, as read before its first step.", f"Train for at least {FEWEST_STEPS} steps.")
        return undecided(f"{said}, and one reading does not show why.", "Watch it train, from its first step.")
    if curve.steps[0]:  # Most signs compare with the start or with the best so far.
        text = f"{said}, but the readings begin at step {curve.steps[0]:,}, and a verdict needs the whole run."
        return undecided(text, "Watch a run from its first step.")
    if case.step < FEWEST_STEPS or len(curve.steps) < _FEWEST_READINGS:
        more = (
            f"Train for at least {FEWEST_STEPS} steps."
            if case.step < FEWEST_STEPS
            else 'Read more often, with schedule="log".'
        )
        healthy = generalisation.healthy(case) if isinstance(case, Evidence) else None
        return healthy or undecided(f"{said}, but there are too few readings to say where it is going.", more)
    if isinstance(case, Losses) and case.record.context.get("several_optimizers"):
        return undecided(
            f"With several optimizers a loss need not fall, so no cause can be told from it: {case.scores()}."
        )
    if found := next(filter(None, (cause(case) for kind, cause in _SIGNS if isinstance(case, kind))), None):
        return found
    found = progress.unexplained(case) if isinstance(case, Evidence) else losses.levelled_off(case)
    return replace(found, text=found.text + _ruled_out(case)) if case.does_badly else found


def _ruled_out(case: Case) -> str:
    checked = {
        "the loss's shapes and range": bool(case.meetings),
        "the gradient's way to the weights": bool(case.flows),
        "a shift in the held-out data": "data" in case.held_out_start,
    }
    cleared = [what for what, was_checked in checked.items() if was_checked]
    return f" No fault was found in {either(cleared)}." if cleared else ""
