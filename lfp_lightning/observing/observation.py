"""A few real batches, and what a module's training step makes of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.calling import call_model
from lfp_lightning.core.errors import NotApplicableError, is_out_of_memory
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.structures import plain, tensors_in
from lfp_lightning.core.untouched import preserved
from lfp_lightning.observing.finding import Key
from lfp_lightning.observing.naming import owners_names
from lfp_lightning.observing.network_call import NetworkCall, Route, find_route
from lfp_lightning.observing.reading import PAIRS, Found, TermReader, shares
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import Replay
from lfp_lightning.observing.script import Script
from lfp_lightning.observing.term import MOST_CLASSES, Term, commonest_classes, has_many_classes, join
from lfp_lightning.observing.what_if import loss_at


class ProbeChanged(BaseException):
    """Raised when the step makes something else of its batches than at first.

    It is no Exception, so that a plugin's ``except Exception`` cannot hide it.
    """


@dataclass(frozen=True)
class Step:
    """One batch's training step, run again.

    Attributes:
        loss: What ``training_step`` returned, or passed to ``manual_backward``.
        terms: The terms of that loss, the main one first. Their predictions have gradients to the model's weights.
        loss_at: What the terms' part of the loss would be at other predictions on the CPU; None if it cannot be told.
    """

    loss: Tensor | None
    terms: list[Term]
    loss_at: Callable[[Sequence[Tensor]], Tensor | None] | None = None


class Look(NamedTuple):
    """One pass over some batches: each term with no graph, the main one first, and the mean loss, or NaN."""

    terms: list[Term]
    loss: float


@dataclass(frozen=True)
class _Seen:
    """What is kept of one batch's first replay. No prediction is, since a language model's are large."""

    batch: object
    seed: int
    terms: dict[Key, Term]
    call: NetworkCall | None
    output: Tensor | None
    gives_output: bool


def _routed(model: nn.Module, run: Replay, found: Found) -> tuple[Term, Route | None]:
    """The term with the inputs of its rows, and the calls that led to it."""
    term = found.term
    route = find_route(model, run.recorder, found.source.tensor.grad_fn, term.target)
    if term.inputs is None and route is not None and len(route.x) == len(term.prediction) and found.reads != PAIRS:
        term = replace(term, inputs=route.coordinates(term.target))
    return term, route


def _close(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.numel() != other.numel():
        return False
    tolerance = max(1e-4, 8 * torch.finfo(one.dtype).eps) if one.is_floating_point() else 0
    one, other = (tensor.detach().flatten().to(one.device).nan_to_num() for tensor in (one, other))
    return bool((one == other).all() or (one - other).float().norm() <= tolerance * other.float().norm())


class Observation:
    """The loss's terms and the network's call, as one replay of ``batches`` shows them. Use it in eval mode.

    Attributes:
        batches: Those that gave a loss. One batch that is served again and again is there once.
        script: Which step is replayed, and in which mode.
        differentiates: Whether the step takes derivatives itself.
        calls_modules: Whether it calls any module that has trainable weights.
        call: Its call of the network, if that can be made again.
        y: The main term's targets for the points of ``call``, if it has any.
        notes: What a reader should know.
        reads: By a term's name, what its prediction stands for, such as "the median", unless that is just the target.
        shares: Each term's share of the first batch's loss, when that was last checked.
        explained: The share of that loss which the terms and any penalty on the weights make up.
        first_loss: That loss at the start.

    Raises:
        NotApplicableError: If the step cannot be run again.
    """

    def __init__(self, model: nn.Module, batches: Sequence[object], script: Script | None = None) -> None:
        self.script, self._read = script or Script(), TermReader()
        self.differentiates = self.calls_modules = False
        self.first_loss = math.nan
        self.explained = 0.0
        self._seen: list[_Seen] = []
        self._owners: dict[Key, str] = {}
        self._shares: dict[Key, float] = {}
        self._reads: dict[Key, str | None] = {}
        self._see_all(model, batches[:1] if all(_same_batch(one, batches[0]) for one in batches[1:]) else batches)
        self.batches = [seen.batch for seen in self._seen]
        first = {key: term for seen in reversed(self._seen) for key, term in seen.terms.items()}
        keys = dict.fromkeys(key for seen in self._seen for key in seen.terms)
        default = (lambda index: "loss") if len(keys) == 1 else (lambda index: f"term {index + 1}")
        self._names = {key: self._owners.get(key) or default(index) for index, key in enumerate(keys)}
        self.reads = {name: reads for key, name in self._names.items() if (reads := self._reads[key])}
        self._levels = {key for key in keys if self._holds_levels(key)}
        for seen in self._seen:
            seen.terms.update({key: replace(seen.terms[key], class_axis=None) for key in self._levels & {*seen.terms}})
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
        if self._seen[0].call is not None:
            with self.row_by_row(model):
                self._keep_call(model)

    def _see_all(self, model: nn.Module, batches: Sequence[object]) -> None:
        for index, batch in enumerate(batches):
            try:
                self._seen += self._see(model, batch, index)
            except NotApplicableError:
                if not 0 < index == len(batches) - 1:  # a step may be written for full batches only
                    raise
        if not self._seen:
            raise NotApplicableError("training_step gave no loss for the probe's batches. Pass probe=(x, y).")
        # A batch with an empty target cannot show what the loss compares, but is read like the others.
        if not self._seen[0].terms and (late := next((at for at, one in enumerate(self._seen) if one.terms), 0)):
            earlier, self._seen = self._seen[: late + 1], self._seen[late + 1 :]
            self._seen[:0] = [again for one in earlier[::-1] for again in self._see(model, one.batch, one.seed, True)]

    def _see(self, model: nn.Module, batch: object, seed: int, leads: bool = False) -> list[_Seen]:
        leads |= not self._seen
        run = self.script.replay(model, batch, seed, owners=leads)
        if not (read := self._read(run)) and run.loss is None:
            return []
        self.differentiates |= run.recorder.differentiates
        self.calls_modules |= bool(run.recorder.calls)
        if leads:
            self._shares, self.explained = shares(run, read)
            self.first_loss = math.nan if run.loss is None else float(run.loss.detach().mean())
        if any(one.key not in self._reads for one in read):
            self._owners = owners_names(model, run, read) | self._owners
            self._reads |= {one.key: one.reads for one in read}
        found = [(one.key, *_routed(model, run, one)) for one in read]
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
        call = None if route is None else NetworkCall.of(route, run.recorder)
        gives_output = route is not None and len(found) == 1 and _close(found[0][1].prediction, route.result)
        return [_Seen(batch, seed, terms, call, route.result.detach() if route and leads else None, gives_output)]

    def _holds_levels(self, key: Key) -> bool:
        """Whether what a binary cross-entropy or its like is given are grey levels, and not two classes."""
        terms = [seen.terms[key] for seen in self._seen if key in seen.terms]
        if terms[0].class_axis is None or terms[0].has_labels or terms[0].link == "softmax":
            return False
        values = torch.cat([term.target.flatten() if term.mask is None else term.target[term.mask] for term in terms])
        if not len(values) or not ((values > values.min()) & (values < values.max())).any():
            return False
        return not torch.allclose(sums := terms[0].target.sum(terms[0].class_axis), torch.ones_like(sums))

    def row_by_row(self, model: nn.Module) -> AbstractContextManager[None]:
        """The mode in which :attr:`call` gives, for single inputs, what the step's call gives for its batch."""
        if self.script.evaluates:
            return self.script.setting(model)
        return self.script.mode.row_by_row(model, self.batches[0])

    def _commonest(self, key: Key) -> Tensor:
        terms = [seen.terms[key] for seen in self._seen if key in seen.terms]
        return commonest_classes(torch.cat([t.target.flatten() if t.mask is None else t.target[t.mask] for t in terms]))

    def _keep_call(self, model: nn.Module) -> None:
        """Keep the simplest way of calling the network that gives the output which the step got."""
        first = self._seen[0]
        if first.call is None or first.output is None:
            return
        call, output = replace(first.call, mode=replace(self.script.mode, normalising=())), first.output
        by_the_step = replace(call, step=partial(self.script.step, batch=first.batch))
        # BatchNorm rounds otherwise with fixed statistics, and a deep stack of it magnifies that to several percent.
        if self.script.mode.normalising and (fixed := _attempt(model, by_the_step, slice(None))) is not None:
            output = fixed
        for way in [call] * (call.first == call.last) + [by_the_step]:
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
        self.call = replace(call, whole_only=not separable).with_rows(
            lambda at, _: torch.cat([self._points(seen.call.per_row[at]) for seen in members if seen.call])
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
            alike = len(members) == len(self._seen) and self.reads_the_output
            terms = [term for seen in members for term in seen.terms.values()]
            counted = all(term.mask is None or (term.has_labels and term.mask.all()) for term in terms)
            if alike and counted and separable and not (self._classes or noisy or self._item_axes > 1):
                self._direct = replace(first.terms[main], name=self._names[main], mask=None)  # type: ignore[index]

    def _separated(self, model: nn.Module, call: NetworkCall, output: Tensor) -> tuple[NetworkCall, bool]:
        """The call by single points, and whether some of them give the same outputs alone as in their batch."""
        axes = call.x.ndim - 1
        if len(call.x) == 1 and axes > 1 and call.x.is_floating_point() and output.shape[:axes] == call.x.shape[:axes]:
            fits = all(tensor.shape[:axes] == call.x.shape[:axes] for tensor in call.per_row.values())
            points = replace(call, item_axes=axes).with_rows(lambda _, t: t.flatten(0, axes - 1)) if fits else None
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
    def first_seen(self) -> list[Term]:
        """The main term in each batch. Its prediction has a shape and no values."""
        main = next(iter(self._names), None)
        return [seen.terms[main] for seen in self._seen if main in seen.terms]

    @property
    def reads_the_output(self) -> bool:
        """Whether the only term's prediction is just what :attr:`call` gives."""
        return all(seen.gives_output for seen in self._seen)

    @property
    def shares(self) -> dict[str, float]:
        return {name: self._shares.get(key, 0.0) for key, name in self._names.items()}

    @property
    def rows(self) -> int:
        """How many points the batches hold."""
        mains = [next(iter(seen.terms.values())).target for seen in self._seen if seen.terms]
        return sum(len(self._points(rows)) for rows in mains or [seen.call.x for seen in self._seen if seen.call])

    @property
    def rows_per_call(self) -> int | None:
        """The points that the step gives the network at once."""
        return None if (call := self._seen[0].call) is None else len(self._points(call.x))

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

    def steps(self, model: nn.Module, batches: Sequence[object] | None = None) -> Iterator[Step]:
        """Replay each batch, or each of some other ``batches``. Only one graph need be alive at a time."""
        own = [(seen.seed, seen.batch) for seen in self._seen]
        for seed, batch in own if batches is None else enumerate(batches):
            run = self.script.replay(model, batch, seed)
            read = {one.key: one for one in self._read(run)}
            terms = self._named({key: _routed(model, run, one)[0] for key, one in read.items()})
            what_if = None if self._classes else partial(loss_at, run.tail, [read[key] for key in terms])
            yield Step(run.loss, list(terms.values()), what_if)

    def first_replay(self, model: nn.Module) -> tuple[Replay, dict[str, Found]]:
        """The first batch's step, recorded anew, and the terms in it by name."""
        run = self.script.replay(model, self._seen[0].batch, self._seen[0].seed)
        return run, {self._names[one.key]: one for one in self._read(run) if one.key in self._names}

    def _replayed(self, model: nn.Module, index: int, check: bool = False) -> tuple[Replay, dict[Key, Term]]:
        seen = self._seen[index]
        run = self.script.replay(model, seen.batch, seen.seed)
        read = self._read(run)
        routes: dict[Key, tuple[Term, Route | None]] = {}
        for one in read:
            # Once the first batch has shown that the inputs are what they were, the others' need not be traced.
            before = seen.terms.get(one.key) if check and index else None
            if before is not None and one.term.inputs is None and before.target.shape == one.term.target.shape:
                routes[one.key] = replace(one.term, inputs=before.inputs), None
            else:
                routes[one.key] = _routed(model, run, one)
        if check:
            self._check(seen, routes, thoroughly=not index)
        if check and not index:
            self._shares, self.explained = shares(run, read)
        return run, self._named({key: term for key, (term, _) in routes.items()})

    def _named(self, found: dict[Key, Term]) -> dict[Key, Term]:
        terms = {}
        with torch.enable_grad():
            for key in (key for key in self._names if key in found):
                term = found[key].map(self._points) if len(found[key].target) == 1 < self._item_axes else found[key]
                axis = term.class_axis and term.class_axis - (found[key].target.ndim - term.target.ndim)
                axis = None if key in self._levels else axis
                terms[key] = replace(term, name=self._names[key], class_axis=axis).with_classes(self._classes.get(key))
        return terms

    def terms(self, model: nn.Module) -> list[Term]:
        """The terms of :meth:`look`."""
        return self.look(model).terms

    def look(self, model: nn.Module, *, check: bool = False) -> Look:
        """Run the step once on each batch. With ``check``, a change raises :class:`ProbeChanged`."""
        if (direct := self._direct_look(model, check)) is not None:
            return direct
        parts: dict[Key, list[Term]] = {key: [] for key in self._names}
        losses = []
        for index in range(len(self._seen)):
            run, terms = self._replayed(model, index, check)
            losses.append(None if run.loss is None else run.loss.detach())
            for key, term in terms.items():
                parts[key].append(term.map(Tensor.detach))
            del run, terms  # or two graphs would be alive at once
        if not all(parts.values()):
            raise NotApplicableError("A term that the loss had at the start is no longer part of it.")
        return Look([join(terms) for terms in parts.values()], self._mean(losses))

    def _mean(self, losses: Sequence[Tensor | None]) -> float:
        """The batches' losses, each weighted by the rows of its main term."""
        mains = [next(iter(seen.terms.values()), None) for seen in self._seen]
        rows = [len(main.target) if main else int(not self.has_terms) for main in mains]
        found = [loss.detach().reshape(()) for loss in losses if loss is not None and loss.numel() == 1]
        if len(found) < len(rows) or not sum(rows):
            return math.nan
        return float(torch.stack(found).cpu().double() @ torch.tensor(rows).double()) / sum(rows)

    def _direct_look(self, model: nn.Module, check: bool) -> Look | None:
        """A look that neither records the step nor builds its graph; None unless the only term is just the output."""
        call, y, direct = self.call, self.y, self._direct
        if direct is None or call is None or y is None or self.differentiates:
            return None
        if len(call.per_row) > 1 and direct.inputs is not None and call.x.ndim <= 2:
            return None
        outputs, losses, returned = [], [], []  # type: ignore[var-annotated]
        try:
            with rehearsal(model, hooks=False) as snapshot, self.script.setting(model):
                module = model.get_submodule(call.last[0])
                vars(module)["forward"] = partial(_noting, returned, module.forward)
                for seen in self._seen:
                    returned.clear()
                    with borrowed_randomness(seen.seed, call.x.device, snapshot.generators):
                        losses.append(self.script.bare_loss(model, seen.batch))
                    outputs.append(returned[call.last[1]][call.output])
        except Exception as error:  # The step may need its graph, or have changed. The recorded replays will tell.
            if is_out_of_memory(error):
                raise
            self._direct = None
            return None
        if check:
            self._replayed(model, 0, check=True)
        prediction = torch.cat(outputs)
        prediction = prediction[seeded_rows(len(prediction), len(y))].reshape(len(y), *direct.prediction.shape[1:])
        return Look([replace(direct, prediction=prediction, target=y, inputs=call.x)], self._mean(losses))

    def _check(self, seen: _Seen, found: dict[Key, tuple[Term, Route | None]], *, thoroughly: bool) -> None:
        if found.keys() != seen.terms.keys():
            raise ProbeChanged
        for key, before in seen.terms.items():
            now, route = found[key]
            masks = [mask for mask in (now.mask, before.mask) if mask is not None]
            if masks and not (torch.equal(masks[0], masks[1]) if len(masks) == 2 else masks[0].all()):
                raise ProbeChanged
            pairs = [(now.target, before.target), (now.inputs, before.inputs)]
            pairs += [] if self._direct is None else [(now.prediction, route.result if route else now.target)]
            if thoroughly and not all(a is None or b is None or _close(a, b) for a, b in pairs):
                raise ProbeChanged


def _noting(returned: list[list[Tensor]], forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    output = forward(*args, **kwargs)
    returned.append([plain(tensor.detach().clone()) for tensor in tensors_in(output)])
    return output


def _same_batch(one: object, other: object) -> bool:
    mine, theirs = tensors_in(one), tensors_in(other)
    return len(mine) == len(theirs) > 0 and all(map(torch.equal, mine, theirs))


def _attempt(model: nn.Module, call: NetworkCall, rows: slice, seed: int = 0) -> Tensor | None:
    """The call's output on some of its own rows, or None if it fails."""
    part = call.with_rows(lambda _, tensor: tensor[rows])
    try:
        with preserved(model, hooks=False) as snapshot, borrowed_randomness(seed, part.x.device, snapshot.generators):
            return call_model(model, part.x, part.bound(part.x))
    except Exception as error:  # The user's model may refuse in any way. Another way of calling it is tried.
        if is_out_of_memory(error):
            raise
        return None
