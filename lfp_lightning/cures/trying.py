"""``try_cures``: from its arguments to its result."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import pytorch_lightning as pl
from torch import nn
from torch.optim import Optimizer
from tqdm.auto import tqdm

from lfp_lightning import diagnosis
from lfp_lightning.core.errors import UsageError
from lfp_lightning.cures.candidates import advised_by, candidates
from lfp_lightning.cures.continuations import StopAt
from lfp_lightning.cures.cure import Cure
from lfp_lightning.cures.engines import Serial, engine_named
from lfp_lightning.cures.experiment import Experiment, is_data_module, weights_of
from lfp_lightning.cures.finished import earlier_curve, read_finished
from lfp_lightning.cures.held_out import Score
from lfp_lightning.cures.isolation import Checkpoint, undisturbed
from lfp_lightning.cures.judging import judge
from lfp_lightning.cures.plain import PlainRecipe, loader_of, no_data, users_module
from lfp_lightning.cures.result import Cured
from lfp_lightning.cures.search import READINGS, Search, rungs
from lfp_lightning.cures.survey import Survey, survey_of
from lfp_lightning.cures.tracking import log_to_wandb
from lfp_lightning.cures.trial import Outcome, Plan, Trial
from lfp_lightning.record import Record
from lfp_lightning.runs.assembly import quiet_lightning

_LIMITS = ("max_steps", "max_epochs", "max_time")
_FEWEST_STEPS = 10


def try_cures(
    build: Callable[[], nn.Module],
    train: object = None,
    val: object = None,
    *,
    budget: float = 2,
    score: Score | None = None,
    cures: Iterable[Cure] = (),
    run: object = None,
    loss: Callable[..., object] | None = None,
    optimizer: Callable[..., Optimizer] | None = None,
    scheduler: Callable[[Optimizer], object] | None = None,
    batch_size: int | None = None,
    trainer: Callable[..., pl.Trainer] | None = None,
    engine: Literal["serial", "ray"] = "serial",
    seed: int = 0,
    **trainer_options: Any,
) -> Cured:
    """Train a run, try what to change in it, and return the better model. Ctrl-C returns the best so far.

    Args:
        build: Returns a fresh LightningModule, or with ``loss`` and ``optimizer`` any ``nn.Module``.
        train: A loader, a data module, a dataset, a list of batches or tensors such as ``(x, y)``. None if the module
            has its own.
        val: Held-out data, likewise.
        budget: The steps of all the trials together, in runs of this length, beyond the run as it is.
        score: ``module -> error``, or each point's error, in the place of the held-out data's. Lower is better.
        cures: Your own, which are tried beside ours.
        run: The run as it is, so that it is not repeated: a Trainer after ``fit``, a run directory or a checkpoint.
        loss: ``(net, batch) -> loss``, for a plain loop.
        optimizer: ``parameters -> optimizer``, likewise.
        scheduler: ``optimizer -> scheduler``, likewise. It is stepped with each step.
        batch_size: For tensors and datasets, which are shuffled. By default tensors are one full batch.
        trainer: ``(module, **trainer_options) -> Trainer``, for a library that has its own, such as ``pina.Trainer``.
        engine: ``"ray"`` runs the trials side by side, on the Ray that ``ray.init`` has started or joined.
        seed: Is set before each call of ``build``.
        **trainer_options: The Trainer's, with ``max_steps`` or ``max_epochs``. Nothing is logged or saved.

    Raises:
        UsageError: If an argument is wrong, or there is nothing to judge the trials by.
    """
    own, make_engine = list(cures) if isinstance(cures, Iterable) else None, engine_named(engine)
    if isinstance(build, nn.Module) or not callable(build):
        raise UsageError("build must be a function that returns a fresh module, such as lambda: MyModule(lr=1e-3).")
    if not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise UsageError(f"budget is a positive number of runs, such as 2, and not {budget!r}.")
    if own is None or not all(isinstance(cure, Cure) for cure in own):
        raise UsageError('cures must list instances of Cure, such as [Cure("wider", build=lambda: Net(width=256))].')
    with quiet_lightning():
        start, records = (None, []) if run is None else read_finished(run)
    options = _with_a_length(trainer_options, start)
    recipe, counts_epochs = _recipe(loss, optimizer, scheduler), options["max_epochs"] != -1
    if recipe is not None and train is None:
        train = no_data(counts_epochs=counts_epochs)
    elif is_data_module(train) and val is not None:
        raise UsageError("A data module has its own held-out data. Leave out val=, or pass two loaders.")
    data = (loader_of(*one, batch_size, counts_epochs=counts_epochs) for one in (("train", train), ("val", val)))
    experiment = Experiment(build, next(data), next(data), recipe, score, seed, trainer, options)
    with undisturbed():
        experiment.draw_initial_weights()
        survey = _survey(experiment)
        total = round(start["global_step"] * budget if start else survey.steps * (1 + budget)) or None
        is_hidden = options.get("enable_progress_bar") is False
        with tqdm(desc="Trying cures", total=total, unit="step", leave=False, disable=is_hidden) as bar:
            trials = make_engine(experiment, survey.yardstick, bar.update)
            result = _try(experiment, survey, trials, budget, own, start, records)
    log_to_wandb(result, options.get("logger"))
    return result


def _recipe(loss: Any, optimizer: Any, scheduler: Any) -> PlainRecipe | None:
    if loss is None and optimizer is None and scheduler is None:
        return None
    if not (callable(loss) and callable(optimizer) and (scheduler is None or callable(scheduler))):
        raise UsageError(
            "Each trial makes its own network and optimizer, so a plain loop gives functions: loss=lambda net, batch: "
            "..., optimizer=lambda parameters: ..., and perhaps scheduler=lambda optimizer: ...."
        )
    return PlainRecipe(loss, optimizer, scheduler)


def _with_a_length(options: dict[str, Any], start: Checkpoint | None) -> dict[str, Any]:
    if all(options.get(limit) in (None, -1) for limit in _LIMITS):
        if start is None:
            raise UsageError("Say how long the run is, with max_steps= or max_epochs=.")
        options = options | {"max_steps": start["global_step"]}
    return options | {limit: -1 for limit in ("max_steps", "max_epochs") if options.get(limit) is None}


def _survey(experiment: Experiment) -> Survey:
    """Start the run, and look at it before its first step. Whatever is wrong with the arguments is raised here."""
    with closing(Trial(experiment, Plan((), 1), None)) as trial:
        if (failure := trial.advance(0).failure) is not None:
            raise failure
        if trial.waiting_with is None:
            raise UsageError("The run takes no step. Check the training data, and max_steps or max_epochs.")
        survey = survey_of(*trial.waiting_with, experiment.val, experiment.score)
    if 0 < survey.steps < _FEWEST_STEPS:
        raise UsageError(f"A run of {survey.steps} steps is too short to compare. Train for at least {_FEWEST_STEPS}.")
    return survey


def _try(
    experiment: Experiment,
    survey: Survey,
    engine: Serial,
    budget: float,
    own: list[Cure],
    start: Checkpoint | None,
    records: Sequence[Record],
) -> Cured:
    stride = math.ceil(survey.steps / READINGS) or 100
    first = Plan((), stride, is_watched=True) if start is None else Plan((StopAt(start["global_step"] + 1),), 1, start)
    causes, interrupted = [], False
    try:
        if start is None:  # The restarts are set beside it at their rungs.
            engine.advance_through(first, [*(rungs(survey.steps, budget) if survey.steps else ()), math.inf])
        else:
            engine.advance({first: first.first_step})
        engine.end(first)
        base = engine.outcomes[first]
        if base.failure is not None and (start is not None or not base.step):
            raise base.failure
        length = base.step if base.failure is None else survey.steps or base.step
        if start is not None:
            base.checkpoint, base.records = start, records
            if survey.yardstick.kind == "held-out error":
                base.curve = earlier_curve(list(records), base.last.error, rungs(length, budget)) | base.curve
        causes = diagnosis.causes(base.records)
        search = Search(engine, base, length, budget, survey)
        search.run([(cure,) for cure in own], *candidates(survey, causes))
    except KeyboardInterrupt:
        if first not in engine.outcomes or not engine.outcomes[first].curve:
            raise
        interrupted = True
    finally:
        for plan in reversed(engine.outcomes):
            engine.end(plan)
    outcomes = dict(engine.outcomes)
    base = outcomes.pop(first)
    assert base.module is not None
    before = base.module, weights_of(base.module)
    rows, best, module = judge(base, outcomes)
    steps = sum(plan.cost(outcome.step) for plan, outcome in outcomes.items())
    verified = experiment.score is not None or not survey.differentiates
    shown = {"Before": before, "After": (module, {})} if best else {"The run as it is": before}
    look = partial(_looks, experiment, shown)
    advised = {cause.key: tuple(advised_by(survey, cause)) for cause in causes}
    model = users_module(module).eval()
    return Cured(best, model, rows, survey.yardstick.kind, verified, causes, advised, steps, interrupted, look)


def _looks(experiment: Experiment, shown: dict[str, Any]) -> dict[str, Sequence[Record]]:
    """The diagnostics' first readings of a copy of each module, with the weights beside it."""
    found: dict[str, Sequence[Record]] = {}
    # A cure among the user's own callbacks would change the trained weights as it did the first ones.
    others = [one for one in experiment.callbacks() if not isinstance(one, Cure)]
    experiment = replace(experiment, options=experiment.options | {"callbacks": others})
    with undisturbed():
        for title, (module, weights) in shown.items():
            (module := copy.deepcopy(module)).load_state_dict(weights, strict=False)
            trained = Cure(title, build=users_module(module).train)
            outcome: Outcome = Trial(experiment, Plan((trained, StopAt(1)), 1, is_watched=True), None).advance(math.inf)
            found[title] = [replace(record, history=record.history[:1]) for record in outcome.records]
    return found
