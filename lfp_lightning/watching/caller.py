"""A model's outputs and terms on a probe: by its own training step, or as the user's arguments say."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from lfp_lightning.core.calling import ROWS_PER_CALL, Forward, call_model
from lfp_lightning.core.errors import NotApplicableError, UsageError, is_out_of_memory
from lfp_lightning.core.structures import tensors_in
from lfp_lightning.observing.declaring import OBSERVE_HINT, Link
from lfp_lightning.observing.network_call import NetworkCall
from lfp_lightning.observing.observation import Look, Observation
from lfp_lightning.observing.replaying import has_training_step
from lfp_lightning.observing.term import Term, commonest_classes, has_many_classes, join, term_from_shapes
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.options import Options
from lfp_lightning.watching.probe import Probe


class CallError(UsageError, RuntimeError):
    """The model refused the user's probe. A RuntimeError too, for measurements that catch torch's and try otherwise."""


class Caller:
    """The one way in which the diagnostics call a model.

    Args:
        options: A diagnostic's, of which ``forward`` and ``target`` count here.
        loop: The run.
        batch: A training batch, whose step tells the link where the user paired the points.

    Attributes:
        call: The step's own call of the network, where one was observed.
        pieces: Into how many a batch is cut, since memory ran out.
        is_proven: Whether a reading has been taken, after which an error is no longer the arguments' fault.
    """

    def __init__(self, options: Options, loop: Loop, batch: object = None) -> None:
        self._options, self._loop, self._batch = options, loop, batch
        self._links: list[Link | None] = []
        self._has_no_call = False
        self.call: NetworkCall | None = None
        self.is_proven, self.pieces = False, 1
        self._observed_rows: int | None = None

    def adopt(self, probe: Probe) -> None:
        """Call the network as it was called for this probe."""
        observed = probe.observation is not None and self._options.forward is None
        self.call = probe.observation.call if probe.observation and observed else None
        if probe.observation is not None:
            self._observed_rows = self._observed_rows or probe.observation.rows_per_call
        self._has_no_call = bool(probe.observation and observed and not self.call and probe.observation.calls_modules)

    def rows_at_once(self, x: Tensor) -> int:
        """How many rows like those of ``x`` go into one call: no more than into one of training's, or two."""
        alike = (len(one) for one in tensors_in(self._batch) if one.ndim and one.shape[1:] == x.shape[1:])
        rows = self._observed_rows or next(alike, ROWS_PER_CALL)
        # Sharded ranks must make as many calls as each other.
        rows = self._loop.ranks.from_first(rows) if self._loop.ranks.sharded else rows
        return max(2, min(rows, ROWS_PER_CALL) // self.pieces)

    def precision(self) -> AbstractContextManager[None]:
        """A context in which the tensors that the model creates are in the run's dtype."""
        return self._loop.precision()

    def bind(self, model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The network as a function of inputs like ``x``, with the other arguments that the step gave those rows."""
        if self._has_no_call:
            raise NotApplicableError(
                "The step's call of the network cannot be repeated on single inputs, as with a batch of graphs. If the "
                "network is a function of one tensor, pass probe=x and forward=lambda model, x: ..."
            )
        return partial(self._call, model, self._options.forward if self.call is None else self.call.bound(x))

    def _call(self, model: nn.Module, forward: Forward | None, x: Tensor) -> Tensor:
        try:
            with self.precision():
                return call_model(model, x, forward)
        except (RuntimeError, TypeError, IndexError) as error:
            if self.is_proven or self.call is not None or is_out_of_memory(error):
                raise
            raise CallError(
                f"Could not call the model on inputs of shape {tuple(x.shape)} and {x.dtype} ({error}). If it takes "
                "something else, pass forward=lambda model, x: ..., or leave out probe= and unpack=."
            ) from error

    def outputs(self, model: nn.Module, x: Tensor, reduce: Callable[[Tensor, slice], Tensor] | None = None) -> Tensor:
        """The outputs for all of ``x``, in chunks and with the rows split over ranks. ``reduce`` shrinks each chunk."""
        if self.call is not None and self.call.whole_only:
            return self.bind(model, x)(x)

        def of_chunk(rows: Tensor, offset: int) -> dict[str, Tensor]:
            output = self.bind(model, rows)(rows)
            return {"": output if reduce is None else reduce(output, slice(offset, offset + len(rows)))}

        return self.map_chunks(of_chunk, x)[""]

    def map_chunks(self, function: Callable[[Tensor, int], dict[str, Tensor]], x: Tensor) -> dict[str, Tensor]:
        """``function(rows, offset)`` for all of ``x``, a call's worth at a time and split over ranks."""
        size = len(x) if self.call is not None and self.call.whole_only else self.rows_at_once(x)

        def of_share(rows: Tensor, offset: int) -> dict[str, Tensor]:
            # Even chunks, since a model that squeezes would lose a lone row's axis.
            chunks = rows.tensor_split(max(1, min(math.ceil(len(rows) / size), len(rows) // 2)))
            parts = list(map(function, chunks, accumulate(map(len, chunks), initial=offset)))
            return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

        return self._loop.ranks.map_rows(of_share, x)

    def look(self, model: nn.Module, probe: Probe, *, check: bool = False) -> Look:
        """The loss and its terms over the whole probe. There is no term for points with no targets.

        With ``check``, raise ProbeChanged if the step no longer makes of its batches what it made at first.
        """
        observation = probe.observation
        if observation is None or self._options.target is not None or self._options.forward is not None:
            return Look([] if probe.y is None else [self._paired_term(model, probe.x, probe.y)], math.nan)
        with self.precision():
            return observation.look(model, check=check)

    def _paired_term(self, model: nn.Module, x: Tensor, y: Tensor) -> Term:
        few = self.bind(model, x[:2])(x[:2])
        link = self._link(model, x, y, few) if y[:2].numel() == few.numel() else None
        layout = term_from_shapes("loss", few, y[:2], link)
        if not has_many_classes(layout):
            term = term_from_shapes("loss", self.outputs(model, x), y, link)
            return join([replace(term, inputs=x)])
        kept = commonest_classes(y[y >= 0].long())

        def fewer(output: Tensor, rows: slice) -> Tensor:
            return term_from_shapes("", output, y[rows], link).with_classes(kept).prediction

        term = term_from_shapes("loss", few[:1].expand(len(y), *few.shape[1:]), y, link)
        return join([replace(term.with_classes(kept, prediction=self.outputs(model, x, fewer)), inputs=x)])

    def _link(self, model: nn.Module, x: Tensor, y: Tensor, output: Tensor) -> Link | None:
        """Targets in [0, 1] that are shaped like the output may be values or classes. Only the loss can tell."""
        if y.is_complex() or y.min() < 0 or y.max() > 1 or self._options.target is not None:
            return None
        if not self._links:
            self._links.append(self._link_of_step(model, (x[:ROWS_PER_CALL], y[:ROWS_PER_CALL]), output))
        return self._links[0]

    def _link_of_step(self, model: nn.Module, pair: tuple[Tensor, Tensor], output: Tensor) -> Link | None:
        by_dtype: Link | None = None if pair[1].is_floating_point() else "sigmoid"
        if not has_training_step(model):
            return by_dtype
        try:
            with self.precision():
                main = Observation(model, [pair if self._batch is None else self._batch]).main
        except NotApplicableError:
            return by_dtype
        if main is None and self._options.forward is None and by_dtype is None:
            raise NotApplicableError(
                f"The loss is written by hand, so the outputs may be values or logits. {OBSERVE_HINT}"
            )
        if main is None or main.class_axis is None:
            return by_dtype if main is None else "identity"
        # A loss on probabilities: the model gives those, or the step has applied the sigmoid itself.
        bounded = bool(output.min() >= 0 and output.max() <= 1)
        return main.link if main.link != "identity" or bounded else "sigmoid"
