"""When a run is examined: before its first step, for faults of set-up, and after its last."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import SequentialSampler

from lfp_lightning.core.errors import is_out_of_memory
from lfp_lightning.diagnosis import faults_of_set_up, remedies
from lfp_lightning.diagnosis.case import FEWEST_STEPS
from lfp_lightning.examination import Ending, Examination, Flow, Remedy, Trial
from lfp_lightning.observing.observation import Observation
from lfp_lightning.record import Cause, Record
from lfp_lightning.watching.budget import Budget
from lfp_lightning.watching.conditions import guarded
from lfp_lightning.watching.examining.carrying import CarryCheck
from lfp_lightning.watching.examining.data import baseline, data_facts
from lfp_lightning.watching.examining.flow import flow, some_of
from lfp_lightning.watching.examining.loss import loss_facts
from lfp_lightning.watching.examining.outputs import is_affine, span, unseen_inputs
from lfp_lightning.watching.examining.settings import has_like_units, settings_of
from lfp_lightning.watching.examining.trials import Bench, can_copy
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.member import Member
from lfp_lightning.watching.memory import free
from lfp_lightning.watching.plain import to_plain
from lfp_lightning.watching.ranks import cause_of, describe

_ROWS, _MOST_BATCHES = 32, 8  # on which a unit must be off to count as dead
_TRIAL_SECONDS = 2.5  # nominal ones, for all of a run's trials
_SHORTEST_TRIAL, _FEWEST_TRIALS = 15, 4
_MOST_KEPT = 1 << 22  # values of the first weights


class Examiner:
    """Adds an ``Examination`` to the records of a run's spectra. A measurement that fails is left out.

    Every rank takes each measurement, since a step may communicate, and keeps rank 0's result.
    """

    def __init__(self, loop: Loop, members: Sequence[Member], budget: Budget) -> None:
        self._loop, self._members, self._budget = loop, members, budget
        self._carry = CarryCheck()
        self._examined: set[Member] = set()
        self._first: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._rates: list[float] = []
        self._ended: int | None = None

    def _subject(self, *sources: str) -> tuple[Member, Observation] | tuple[None, None]:
        for member in () if self._loop.ranks.sharded else self._members:
            is_spectrum = member.diagnostic.record.kind == "spectrum" and member.source in sources
            if is_spectrum and member.sight and (observation := member.sight.probe.observation):
                return member, observation
        return None, None

    @contextmanager
    def _forgiven(self, member: Member) -> Iterator[None]:
        try:
            with self._budget.spending(None):
                yield
        except Exception as error:
            if cause_of(error) is not Cause.DIVERGED:  # The readings tell of that.
                _examination(member).setdefault("failed", []).append(describe(error))
            if is_out_of_memory(error):
                free(error)

    @contextmanager
    def _measuring(self, member: Member) -> Iterator[None]:
        with self._forgiven(member), guarded(self._loop), self._loop.precision(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The step's own have been given by the run.
            yield

    @property
    def _records(self) -> list[Record]:
        return [member.diagnostic.record for member in self._members]

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._loop.optimizers for group in optimizer.param_groups]

    def _keep(self, member: Member, into: Examination | Ending, **measures: Callable[[], object]) -> None:
        for key, measure in measures.items():
            with self._measuring(member):
                if (found := self._loop.ranks.from_first(to_plain(measure(), key))) is not None:
                    cast(dict[str, Any], into)[key] = found

    def at_the_start(self, waiting: Sequence[Member]) -> None:
        """Examine the probes that are new, and warn once of what is sure to be wrong."""
        loop, model = self._loop, self._loop.model
        if not self._sums and not loop.ranks.sharded and self._subject("train", "train+val")[0]:
            self._sums = _sums(model)
        new = None
        for member, observation in (self._subject("train", "train+val"), self._subject("val")):
            if member is None or observation is None or member in waiting or member in self._examined:
                continue
            self._examined.add(member)
            if "data" not in _examination(member):
                self._examine(member, observation)
                new = new or member
        if new is None or not (loop.speaks and loop.trains):
            return
        with self._forgiven(new):
            if faults := faults_of_set_up(self._records):
                has = "has" if any(fault.certainty == "proved" for fault in faults) else "may have"
                said = " ".join(f"{fault.text} {fault.advice}" for fault in faults)
                warnings.warn(f"This run {has} a fault in its set-up. {said}", RuntimeWarning, stacklevel=1)

    def _examine(self, member: Member, observation: Observation) -> None:
        loop, found, trains = self._loop, _examination(member), member.source != "val"

        def in_order() -> bool:
            return trains and isinstance(getattr(loop.loader("train"), "sampler", None), SequentialSampler)

        self._keep(member, found, data=lambda: data_facts(observation, in_order=in_order()))
        if not trains:
            return
        self._keep(
            member,
            found,
            loss=lambda: loss_facts(loop.model, observation),
            flow=lambda: self._flow(member, observation, 1),
            settings=lambda: settings_of(loop, found["flow"]["layers"] if "flow" in found else ()),
        )
        weights = {name: weight for name, weight in loop.model.named_parameters() if weight.requires_grad}
        may_try = getattr(member.diagnostic, "_tries_remedies", False) and not loop.step and can_copy(loop.optimizers)
        if may_try and sum(weight.numel() for weight in weights.values()) <= _MOST_KEPT:
            self._first = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
            self._note_rates()

    def _flow(self, member: Member, observation: Observation, most: int) -> Flow:
        count = min(most, math.ceil(_ROWS / (observation.rows_per_call or _ROWS)))
        batches = observation.batches[:: max(1, len(observation.batches) // count)][:count]
        optimised = {id(weight) for group in self._groups for weight in group["params"]} if self._groups else None
        return flow(self._loop.model, batches, member.data.running, optimised)

    def _note_rates(self) -> None:
        now = [float(max(group["lr"], group.get("initial_lr", 0))) for group in self._groups]
        self._rates = list(map(max, now, self._rates)) if len(now) == len(self._rates) else now

    def after_step(self) -> None:
        """Note the rates, and whether gradients are cleared. Call it at each step that is read, outside the reading."""
        member, _ = self._subject("train", "train+val")
        if member is not None and self._loop.trains and len(self._loop.optimizers) < 2:
            groups = [group["params"] for group in self._groups]
            self._carry.look(chain(*groups) if groups else self._loop.model.parameters())
            if self._carry.carried:
                _examination(member)["carried_over"] = self._carry.carried
            if self._first:
                self._note_rates()

    def at_the_end(self) -> None:
        """Examine the last weights, and try the remedies that the diagnosis has in mind."""
        loop, model = self._loop, self._loop.model
        (member, observation), (held_out, judge) = self._subject("train", "train+val"), self._subject("val")
        if member is None or observation is None or self._ended == loop.step or 0 < loop.step < FEWEST_STEPS:
            return
        self._ended, end = loop.step, Ending(step=loop.step)
        _examination(member)["end"] = end
        is_a_sum = len(observation.shares) > 1 or _examination(member).get("loss", {}).get("penalty")
        self._keep(
            member,
            end,
            flow=lambda: self._flow(member, observation, _MOST_BATCHES),
            loss=lambda: loss_facts(model, observation) if is_a_sum else None,
            baseline=lambda: _baseline(member, None),
        )
        with self._measuring(member):
            end.update(loop.ranks.from_first(self._last_weights(member)))
        if observation.differentiates:
            self._keep(member, end, output=lambda: self._output(member, observation))
        elif layers := end["flow"]["layers"] if "flow" in end else []:
            self._keep(
                member,
                end,
                is_affine=lambda: is_affine(model, observation, layers[-1]),
                unseen=lambda: unseen_inputs(model, observation),
                span=lambda: span(observation.terms(model)[0]) if observation.predictions_per_row > 2 else None,
            )
        if held_out is not None:
            _examination(held_out)["end"] = theirs = Ending(step=loop.step)
            self._keep(held_out, theirs, baseline=lambda: _baseline(held_out, member))
        if loop.ranks.agreed(bool(self._first) and can_copy(loop.optimizers) and loop.step > 0):
            self._try_remedies(member, observation, judge or observation, end)

    def _last_weights(self, member: Member) -> Ending:
        loop, model, now = self._loop, self._loop.model, _sums(self._loop.model)
        unmoved = [name for name, sums in now.items() if torch.equal(sums, self._sums.get(name, sums + 1))]
        decayed = [group for group in self._groups if group.get("weight_decay")]
        found = Ending(weight_size=sum(float(w.detach().norm()) ** 2 for group in decayed for w in group["params"]))
        if loop.step >= member.first_step + FEWEST_STEPS and not member.resumed:
            found["unmoved"] = some_of(unmoved, len(now))
            layers = _examination(member).get("settings", {}).get("layers", [])
            constant = [layer["name"] for layer in layers if layer["is_constant"]]
            found["alike"] = [name for name in constant if has_like_units(model.get_parameter(name))]
        if loop.trains and not member.data.running:
            found["in_eval"] = [name for name, module in model.named_modules() if _depends_on_mode(module)]
        return found

    def _output(self, member: Member, observation: Observation) -> tuple[float, ...] | None:
        if observation.call is None or member.sight is None:
            return None
        with observation.row_by_row(self._loop.model):
            output = member.sight.caller.outputs(self._loop.model, member.sight.probe.x).real.float()
        squares = output.square(), output.var(0), (output - output.median(0).values).square().median(0).values
        return tuple(float(one.mean().sqrt()) for one in squares)

    def _try_remedies(self, member: Member, observation: Observation, judge: Observation, end: Ending) -> None:
        loop, trials = self._loop, list[Trial]()
        with self._measuring(member):
            wanted, seconds = loop.ranks.from_first((remedies(self._records), member.data.work.step_seconds))
            steps = int(min(_TRIAL_SECONDS / seconds / max(len(wanted) + 1, _FEWEST_TRIALS), loop.step / 2))
            if wanted and steps >= _SHORTEST_TRIAL:
                optimizer, mode = loop.optimizers[0], member.data.running
                bench = Bench(loop.model, observation, judge, optimizer, self._rates, self._first, mode)
                end["trial_loss"], end["trials"] = loop.ranks.from_first(bench.score()), trials
        if "trials" not in end:
            return

        def attempt(remedy: Remedy) -> None:
            with self._measuring(member):
                loss = loop.ranks.from_first(bench.tried(remedy, steps))
                trials.append(Trial(remedy=remedy, steps=steps, loss=loss))

        for remedy in wanted:
            attempt(remedy)
        # The same with nothing changed shows what is owed to the probe and to more steps, and not to a remedy.
        for onward in sorted({one["remedy"].get("onward", False) for one in trials if one["loss"] < end["trial_loss"]}):
            if (control := Remedy(kind="none", onward=onward)) not in wanted:
                attempt(control)

    def release(self) -> None:
        self._carry.release()
        self._first = {}


def _examination(member: Member) -> Examination:
    return member.diagnostic.record.context.setdefault("examination", Examination())


def _depends_on_mode(module: nn.Module) -> bool:
    """Whether it is a dropout or BatchNorm layer that eval mode changes. A user's block may only be named after one."""
    kind, is_layer = type(module).__name__, next(module.children(), None) is None
    drops = "Dropout" in kind and is_layer and getattr(module, "p", True)
    return bool(drops or ("BatchNorm" in kind and getattr(module, "track_running_stats", False)))


@torch.no_grad()
def _sums(model: nn.Module) -> dict[str, Tensor]:
    """Numbers that change with any of a trainable weight's values."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: torch.stack([weight.sum().real, weight.norm()]) for name, weight in weights.items()}


def _baseline(member: Member, training: Member | None) -> object:
    mine, theirs = (one and one.sight and one.sight.main for one in (member, training))
    return baseline(*mine, theirs[0] if theirs else None) if mine and (theirs or training is None) else None
