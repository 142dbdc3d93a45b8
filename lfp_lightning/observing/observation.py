"""A few real batches, and what a module's training step makes of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.calling import call_model
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.structures import plain, tensors_in
from lfp_lightning.core.untouched import preserved
from lfp_lightning.observing.checking import Verdict, check
from lfp_lightning.observing.finding import Key
from lfp_lightning.observing.network_call import NetworkCall, Route, find_route
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import Replay, replay, run_step
from lfp_lightning.observing.reshaping import restored
from lfp_lightning.observing.term import MOST_CLASSES, Term, commonest_classes, has_many_classes, join


class ProbeChanged(BaseException):
    """The step no longer makes of its batches what it made at first. No plugin's ``except Exception`` may hide that."""


@dataclass(frozen=True)
class Step:
    """One batch's training step, run again.

    Attributes:
        loss: What ``training_step`` returned, or passed to ``manual_backward``.
        terms: The terms of that loss, the main one first. Their predictions have gradients to the model's weights.
    """

    loss: Tensor | None
    terms: list[Term]


class Look(NamedTuple):
    """One pass over some batches: each term with no graph, the main one first, and the mean loss, or NaN."""

    terms: list[Term]
    loss: float


@dataclass(frozen=True)
class _Seen:
    """What is kept of one batch's first replay. No prediction is, since a language model's are large."""

    batch: Any
    batch_idx: int
    verdicts: dict[Key, Verdict]
    terms: dict[Key, Term]
    call: NetworkCall | None
    output: Tensor | None
    gives_output: bool


def _terms_of(model: nn.Module, run: Replay, verdicts: dict[Key, Verdict]) -> Iterator[tuple[Key, Term, Route | None]]:
    for key in (key for key in verdicts if key in run.candidates):
        candidate = run.candidates[key]
        with torch.enable_grad():
            term = restored(candidate, verdicts[key], run.recorder)
        route = find_route(model, run.recorder, candidate.node, term.target)
        if term.inputs is None and route is not None and len(route.x) == len(term.prediction):
            term = replace(term, inputs=route.coordinates(term.target))
        yield key, term, route


def _close(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.numel() != other.numel():
        return False
    tolerance = max(1e-4, 8 * torch.finfo(one.dtype).eps) if one.is_floating_point() else 0
    one, other = (tensor.detach().flatten().to(one.device).nan_to_num() for tensor in (one, other))
    return bool((one == other).all() or (one - other).float().norm() <= tolerance * other.float().norm())


class Observation:
    """Replays ``batches`` once, to learn the loss's terms and the network's call. Use it in eval mode.

    Attributes:
        batches: Those that gave a loss, without repeats.
        differentiates: Whether the step takes derivatives itself.
        calls_modules: Whether it calls any module that has trainable weights.
        call: Its call of the network, if that can be made again.
        y: The main term's targets for the points of ``call``, if it has any.
        notes: What a reader should know.

    Raises:
        NotApplicableError: If the step cannot be run again.
    """

    def __init__(self, model: nn.Module, batches: Sequence[Any]) -> None:
        self.differentiates = self.calls_modules = False
        self._seen: list[_Seen] = []
        for index, batch in enumerate(batches):
            if index and _same_batch(batch, batches[0]):
                continue
            try:
                self._see(model, batch, index)
            except NotApplicableError:
                if not 0 < index == len(batches) - 1:  # a step may be written for full batches only
                    raise
        if not self._seen:
            raise NotApplicableError("training_step gave no loss for the probe's batches. Pass probe=(x, y).")
        self.batches = [seen.batch for seen in self._seen]
        first = {key: term for seen in reversed(self._seen) for key, term in seen.terms.items()}
        keys = dict.fromkeys(key for seen in self._seen for key in seen.terms)
        default = (lambda index: "loss") if len(keys) == 1 else (lambda index: f"term {index + 1}")
        self._names = {key: first[key].name or default(index) for index, key in enumerate(keys)}
        self._classes = {key: self._commonest(key) for key in keys if has_many_classes(first[key])}
        self.notes = [
            f"The head has over {MOST_CLASSES:,} classes. The {len(kept):,} that are commonest in the probe are read "
            "one by one, and the others together as one."
            for kept in self._classes.values()
        ]
        self._item_axes = 1
        self.call: NetworkCall | None = None
        self.y: Tensor | None = None
        self._direct: Term | None = None
        self._keep_call(model)

    def _see(self, model: nn.Module, batch: Any, batch_idx: int) -> None:
        run = replay(model, batch, batch_idx)
        if run.loss is None and not run.candidates:
            return
        self.differentiates |= run.recorder.differentiates
        self.calls_modules |= bool(run.recorder.calls)
        verdicts = check(run.loss, run.candidates)
        found = list(_terms_of(model, run, verdicts))
        # What was declared leads, then the term with the most points, and of those one that has a target.
        found.sort(
            key=lambda item: (0, 0) if item[0][0] == "declared" else (1, -len(item[1].target), item[1].is_residual)
        )
        if found:
            route = found[0][2]
        else:
            route = None if run.loss is None else find_route(model, run.recorder, run.loss.grad_fn, None)
        terms = {
            key: replace(term.map(Tensor.detach), prediction=torch.empty(()).expand(term.prediction.shape))
            for key, term, _ in found
        }
        self._seen.append(
            _Seen(
                batch,
                batch_idx,
                verdicts,
                terms,
                None if route is None else NetworkCall.of(route, run.recorder),
                None if route is None or self._seen else route.result.detach(),
                route is not None and len(found) == 1 and _close(found[0][1].prediction, route.result),
            )
        )

    def _commonest(self, key: Key) -> Tensor:
        terms = [seen.terms[key] for seen in self._seen if key in seen.terms]
        return commonest_classes(torch.cat([t.target.flatten() if t.mask is None else t.target[t.mask] for t in terms]))

    def _keep_call(self, model: nn.Module) -> None:
        """Keep the simplest way of calling the network that gives the output which the step got."""
        first = self._seen[0]
        if first.call is None or first.output is None:
            return
        call, output = first.call, first.output
        for way in [call] * (call.first == call.last) + [replace(call, batch=first.batch)]:
            exact = _close(result := _attempt(model, way, slice(None)), output)
            call, separable = self._separated(model, way, output) if exact else (way, False)
            # A model that samples even in eval mode cannot be checked, but is called in the same way.
            noisy = not (separable or result is None or _close(result, _attempt(model, way, slice(None), seed=1)))
            if exact or noisy:
                break
        else:
            return
        separable |= noisy
        members = [
            seen for seen in self._seen if seen is first or (separable and seen.call and first.call.joins(seen.call))
        ]
        self.call = call.with_rows(
            lambda at, _: torch.cat([self._points(seen.call.per_row[at]) for seen in members if seen.call]),
            whole_only=not separable,
        )
        main = next(iter(self._names), None)
        targets = [self._points(seen.terms[main].target) for seen in members if main in seen.terms]
        # A derivative's target, such as a PINN's forcing, is not the network's.
        is_own = (
            main in first.terms
            and not first.terms[main].is_residual
            and (first.gives_output or not self.differentiates)
        )
        if is_own and len({t.shape[1:] for t in targets}) == 1 and sum(map(len, targets)) == len(self.call.x):
            self.y = torch.cat(targets)
            alike = len(members) == len(self._seen) and all(seen.gives_output for seen in members)
            counted = all(term.mask is None or term.mask.all() for seen in members for term in seen.terms.values())
            if alike and counted and separable and not (self._classes or noisy or self._item_axes > 1):
                self._direct = replace(first.terms[main], name=self._names[main], mask=None)  # type: ignore[index]

    def _separated(self, model: nn.Module, call: NetworkCall, output: Tensor) -> tuple[NetworkCall, bool]:
        """The call by single points, and whether some of them give the same outputs alone as in their batch."""
        axes = call.x.ndim - 1
        if len(call.x) == 1 and axes > 1 and call.x.is_floating_point() and output.shape[:axes] == call.x.shape[:axes]:
            fits = all(tensor.shape[:axes] == call.x.shape[:axes] for tensor in call.per_row.values())
            points = call.with_rows(lambda _, tensor: tensor.flatten(0, axes - 1), item_axes=axes) if fits else None
            if points and _close(_attempt(model, points, slice(1, 9, 2)), output.flatten(0, axes - 1)[1:9:2]):
                self._item_axes = axes
                return points, True
        rows = slice(len(call.x) // 2, len(call.x) // 2 + 4)
        return call, len(call.x) == 1 or _close(_attempt(model, call, rows), output[rows])

    def _points(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, self._item_axes - 1)

    @property
    def has_terms(self) -> bool:
        return bool(self._names)

    @property
    def main(self) -> Term | None:
        """The main term in the first batch. Its prediction has a shape and no values."""
        return next(iter(self._seen[0].terms.values()), None)

    @property
    def rows(self) -> int:
        """How many points the batches hold."""
        mains = [next(iter(seen.terms.values())).target for seen in self._seen if seen.terms]
        return sum(len(self._points(rows)) for rows in mains or [seen.call.x for seen in self._seen if seen.call])

    @property
    def predictions_per_row(self) -> int:
        """The size of one point's prediction, as it is kept."""
        if (main := self.main) is None:
            return 0
        return self._points(main.target)[0].numel() * min(MOST_CLASSES, main.prediction.numel() // main.target.numel())

    def cut(self, size: int | None) -> Tensor:
        """Keep at most ``size`` of the points for :attr:`call`, and return them."""
        assert self.call is not None
        if not self.call.whole_only and size is not None and size < len(self.call.x):
            rows = seeded_rows(len(self.call.x), size)
            self.call, self.y = self.call.with_rows(lambda _, t: t[rows]), None if self.y is None else self.y[rows]
        return self.call.x

    def steps(self, model: nn.Module) -> Iterator[Step]:
        """Replay each batch. Only one graph need be alive at a time."""
        for index in range(len(self._seen)):
            run, terms = self._replayed(model, index)
            yield Step(run.loss, list(terms.values()))

    def _replayed(self, model: nn.Module, index: int, check: bool = False) -> tuple[Replay, dict[Key, Term]]:
        seen = self._seen[index]
        run = replay(model, seen.batch, seen.batch_idx)
        routes = {key: (term, route) for key, term, route in _terms_of(model, run, seen.verdicts)}
        if check:
            self._check(routes)
        found, terms = {key: term for key, (term, _) in routes.items()}, {}
        with torch.enable_grad():
            for key in (key for key in self._names if key in found):
                term = found[key].map(self._points) if len(found[key].target) == 1 < self._item_axes else found[key]
                axis = term.class_axis and term.class_axis - (found[key].target.ndim - term.target.ndim)
                terms[key] = replace(term, name=self._names[key], class_axis=axis).with_classes(self._classes.get(key))
        return run, terms

    def terms(self, model: nn.Module, *, check: bool = False) -> list[Term]:
        """The terms of :meth:`look`."""
        return self.look(model, check=check).terms

    def look(self, model: nn.Module, *, check: bool = False) -> Look:
        """Run the step once on each batch. With ``check``, a change raises :class:`ProbeChanged`."""
        if (direct := self._direct_look(model, check)) is not None:
            return direct
        parts: dict[Key, list[Term]] = {key: [] for key in self._names}
        losses = []
        for index in range(len(self._seen)):
            run, terms = self._replayed(model, index, check and not index)
            losses.append(None if run.loss is None else run.loss.detach())
            for key, term in terms.items():
                parts[key].append(term.map(Tensor.detach))
            del run, terms  # or two graphs would be alive at once
        if not all(parts.values()):
            raise NotApplicableError("A term that the loss had at the start is no longer part of it.")
        return Look([join(terms) for terms in parts.values()], self._mean(losses))

    def _mean(self, losses: Sequence[Tensor | None]) -> float:
        """The batches' losses, each weighted by the rows of its main term."""
        rows = [len(next(iter(seen.terms.values())).target) if seen.terms else 0 for seen in self._seen]
        found = [loss.detach().reshape(()) for loss in losses if loss is not None and loss.numel() == 1]
        if len(found) < len(rows) or not sum(rows):
            return math.nan
        return float(torch.stack(found).cpu().double() @ torch.tensor(rows).double()) / sum(rows)

    def _direct_look(self, model: nn.Module, check: bool) -> Look | None:
        """Where the only term is just the network's output, the step need not be recorded, nor its graph built."""
        call, y, direct = self.call, self.y, self._direct
        if direct is None or call is None or y is None or self.differentiates:
            return None
        if len(call.per_row) > 1 and direct.inputs is not None and call.x.ndim <= 2:
            return None
        outputs, losses, returned = [], [], []  # type: ignore[var-annotated]
        try:
            with rehearsal(model, hooks=False) as snapshot:
                module = model.get_submodule(call.last[0])
                vars(module)["forward"] = partial(_noting, returned, module.forward)
                for seen in self._seen:
                    returned.clear()
                    with borrowed_randomness(seen.batch_idx, call.x.device, snapshot.generators):
                        losses.append(run_step(model, seen.batch, seen.batch_idx))
                    outputs.append(returned[call.last[1]][call.output])
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The step may need its graph, or have changed. The recorded replays will tell.
            self._direct = None
            return None
        if check:
            self._replayed(model, 0, check=True)
        prediction = torch.cat(outputs)
        prediction = prediction[seeded_rows(len(prediction), len(y))].reshape(len(y), *direct.prediction.shape[1:])
        return Look([replace(direct, prediction=prediction, target=y, inputs=call.x)], self._mean(losses))

    def _check(self, found: dict[Key, tuple[Term, Route | None]]) -> None:
        for key, before in self._seen[0].terms.items():
            if key not in found:
                raise ProbeChanged
            now, route = found[key]
            pairs = [(now.target, before.target), (now.inputs, before.inputs)]
            pairs += [] if self._direct is None else [(now.prediction, route.result if route else now.target)]
            if not all(a is None or b is None or _close(a, b) for a, b in pairs):
                raise ProbeChanged


def _noting(returned: list[list[Tensor]], forward: Callable, /, *args: object, **kwargs: object) -> object:
    output = forward(*args, **kwargs)
    returned.append([plain(tensor.detach().clone()) for tensor in tensors_in(output)])
    return output


def _same_batch(one: Any, other: Any) -> bool:
    mine, theirs = tensors_in(one), tensors_in(other)
    return len(mine) == len(theirs) > 0 and all(map(torch.equal, mine, theirs))


def _attempt(model: nn.Module, call: NetworkCall, rows: slice, seed: int = 0) -> Tensor | None:
    """The call's output on some of its own rows, or None if it fails."""
    part = call.with_rows(lambda _, tensor: tensor[rows])
    try:
        with preserved(model, hooks=False) as snapshot, borrowed_randomness(seed, part.x.device, snapshot.generators):
            return call_model(model, part.x, part.bound(part.x))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The model is the user's, and may refuse in any way. Another way of calling it is tried.
        return None
