"""What a probe's data is like, and how well plain methods predict its targets."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lfp_lightning.core.structures import tensors_in
from lfp_lightning.examination import Baseline, Columns, DataFacts
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.term import Term
from lfp_lightning.watching.errors import coordinates

_MOST_COLUMNS, _MOST_VALUES = 256, 1 << 18
_FEWEST_IN_A_BATCH = 8
_FEWEST_ROWS, _MOST_FEATURES, _MOST_FITTED = 12, 512, 1 << 23
_PENALTIES = (1e-6, 1e-4, 1e-2, 1e-1, 1.0, 10.0)  # of ridge regression, over the mean eigenvalue
_NEIGHBOURS = (2, 5, 15)
_UNUSED = 0.01  # a direction's spread over the largest


def as_columns(values: Tensor) -> Tensor:
    """(points, columns): the features of a table or a series, and otherwise all values as one column."""
    is_table = 1 < values.ndim <= 3 and values.shape[-1] <= _MOST_COLUMNS
    return values.detach().reshape(-1, values.shape[-1] if is_table else 1)


def _described(values: Tensor) -> Columns:
    rows = as_columns(values[:: max(1, min(values.numel() // _MOST_VALUES, len(values) // 16))]).cpu().double()
    rows = rows.where(rows.isfinite(), rows.where(rows.isfinite(), torch.nan).nanmean(0).nan_to_num())
    return Columns(mean=rows.mean(0), spread=rows.std(0, correction=0), low=rows.amin(0), high=rows.amax(0))


def data_facts(observation: Observation, *, in_order: bool) -> DataFacts:
    """What a probe's data is like. ``in_order`` says that the run takes its batches in the order of the dataset."""
    given = [tensors_in(batch) for batch in observation.batches]
    spoiled = {bool(at) for tensors in given for at, one in enumerate(tensors) if not one.isfinite().all()}
    is_in_inputs = False in spoiled if observation.call is None else not observation.call.x.isfinite().all()
    facts = DataFacts(not_finite=["inputs" if is_in_inputs else "targets"] if spoiled else [])
    terms = observation.first_seen
    inputs = [term.inputs for term in terms if term.inputs is not None]
    inputs = inputs or ([] if observation.call is None else [observation.call.x])
    if inputs and inputs[0].is_floating_point():
        facts["inputs"] = _described(torch.cat([one for one in inputs if one.shape[1:] == inputs[0].shape[1:]]))
    if not terms or terms[0].is_residual:
        return facts
    facts["grid"] = tuple(terms[0].target.shape[1:])
    if terms[0].class_axis is None:
        targets = [term.target if term.mask is None else term.target[term.mask] for term in terms]
        facts["targets"] = _described(torch.cat([one for one in targets if one.shape[1:] == targets[0].shape[1:]]))
    else:
        labels = [_labels(term) for term in terms]
        facts["classes"] = torch.cat(labels).bincount()
        if in_order and len(labels) > 1 and len(labels[0]) == len(terms[0].target) >= _FEWEST_IN_A_BATCH:
            facts["sorted_batches"] = sum(len(one.unique()) == 1 for one in labels) / len(labels)
    return facts


def _labels(term: Term) -> Tensor:
    if term.has_labels:
        return (term.target.flatten() if term.mask is None else term.target[term.mask]).cpu()
    return (term.target.argmax(term.class_axis) if term.link == "softmax" else term.target > 0.5).flatten().long().cpu()


def baseline(term: Term, errors: TermErrors, training: Term | None = None) -> Baseline | None:
    """How plain methods predict a term's targets; held-out ones, as fitted on the ``training`` term's."""
    terms = [term] if training is None else [term, training]
    if errors.constant or any(one.inputs is None or len(one.inputs) < _FEWEST_ROWS for one in terms):
        return None
    inputs = [one.inputs for one in terms if one.inputs is not None]
    if len({(x.shape[1:], one.prediction.shape[1:]) for x, one in zip(inputs, terms, strict=True)}) > 1:
        return None
    if max(inputs[0].numel(), errors.target.numel()) > _MOST_FITTED:
        return None
    x = _features(coordinates(Term("", term.prediction, term.target, inputs=torch.cat(inputs))))
    count, y = len(inputs[0]), errors.target.reshape(len(inputs[0]), -1)

    def scored(predictions: Iterator[Tensor]) -> list[tuple[float, Tensor]]:
        readings = [errors(prediction) for prediction in predictions]
        chance = errors.context["chance_error"]
        totals = [(1 - r["accuracy"]) / (chance or math.inf) if "accuracy" in r else r["total_error"] for r in readings]
        return list(zip(totals, (reading["band_error"] for reading in readings), strict=True))

    found = within = scored(_predictions(x[:count], y, None))
    if training is not None:
        found = scored(_predictions(x[count:], training.values()[1].flatten(1), x[:count]))
    return Baseline(
        error=min(error for error, _ in found),
        linear=found[0][0],
        constant=float(errors.bands.total_error(errors.target.mean(0) - errors.target)),
        repeated=0.0 if training is None else _repeated(inputs[0], inputs[1]),
        novel=0.0 if training is None else _novel(x[:count], x[count:]),
        within=min(error for error, _ in within),
        bands=torch.minimum(found[0][1], found[1][1]),
    )


def _repeated(inputs: Tensor, others: Tensor) -> float:
    rows = torch.cat([inputs, others]).detach().cpu().reshape(len(inputs) + len(others), -1).double()
    marks = (rows * torch.rand(rows.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")).sum(1)
    return float(torch.isin(marks[: len(inputs)], marks[len(inputs) :]).float().mean())


def _novel(x: Tensor, known: Tensor) -> float:
    centre = known.mean(0)
    _, sizes, directions = torch.linalg.svd(known - centre, full_matrices=False)
    used = directions[sizes > _UNUSED * sizes[0]]
    if 4 * len(used) > len(known):  # So few points leave directions out by chance.
        return 0.0
    return max(0.0, 1 - float(((x - centre) @ used.T).square().sum()) / (float((x - centre).square().sum()) or 1e-30))


def _features(inputs: Tensor) -> Tensor:
    """The inputs as rows: standardised, as a table's columns need, and projected at random where they are many."""
    x = inputs.detach().cpu().reshape(len(inputs), -1).double().nan_to_num(0, 0, 0)
    spread = x.std(0)
    # A picture's border is nearly constant, and must not be blown up to the size of its middle.
    x = (x - x.mean(0)) / spread.clamp(min=max(float(spread.mean()) * (x.shape[1] >= 64), 1e-30))
    if min(x.shape) <= _MOST_FEATURES:
        return x
    return x @ torch.randn(x.shape[1], _MOST_FEATURES, generator=torch.Generator().manual_seed(0), device="cpu").to(x)


def _predictions(x: Tensor, y: Tensor, at: Tensor | None) -> Iterator[Tensor]:
    """The predictions of ridge regression and of neighbours, ``at`` other points or at each of ``x`` from the rest."""

    def miss(prediction: Tensor) -> float:
        return float((prediction - y).square().mean().nan_to_num(math.inf))

    centre, mean = x.mean(0), y.mean(0)
    left, sizes, right = torch.linalg.svd(x - centre, full_matrices=False)
    power, along = sizes.square(), left.T @ (y - mean)

    def left_out(penalty: float) -> Tensor:
        kept = power / (power + penalty)
        # With more features than points this is nearly 1, and only float64 keeps the difference.
        leverage = left.square() @ kept + 1 / len(x)
        return y - (y - mean - (left * kept) @ along) / (1 - leverage).clamp(min=1e-12)[:, None]

    penalty = min((one * float(power.mean()) + 1e-30 for one in _PENALTIES), key=lambda one: miss(left_out(one)))
    yield left_out(penalty) if at is None else mean + ((at - centre) @ right.T * (sizes / (power + penalty))) @ along

    def averaged(distances: Tensor, count: int) -> Tensor:
        near, rows = distances.topk(min(count, len(x) - 1), largest=False)
        weights = 1 / (near + 1e-6 * near.mean() + 1e-30)
        weights /= weights.sum(1, keepdim=True)
        return sum((weights[:, [k]] * y[rows[:, k]] for k in range(rows.shape[1])), torch.zeros(()).to(y))

    among = torch.cdist(x, x).fill_diagonal_(math.inf)
    count = min(_NEIGHBOURS, key=lambda count: miss(averaged(among, count)))
    yield averaged(among if at is None else torch.cdist(at, x), count)
