"""The base class of every diagnostic, built in or not: what a plugin writes, and what it may call."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from lfp_lightning import report
from lfp_lightning.callbacks.engine.calling import CallError, Forward, call_model
from lfp_lightning.callbacks.engine.hooks import TrainerHooks
from lfp_lightning.callbacks.engine.options import Options, default_name_of
from lfp_lightning.callbacks.engine.ranks import Rows
from lfp_lightning.callbacks.engine.reader import Reader
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.engine.schedule import Schedule
from lfp_lightning.callbacks.engine.silent_copy import silent_copy, training_loss
from lfp_lightning.callbacks.probe import Probe, Target
from lfp_lightning.core.unpacking import Unpack
from lfp_lightning.core.untouched import untouched
from lfp_lightning.record import Reading, Record

if TYPE_CHECKING:
    from pandas import DataFrame

# With more, the activations of a small convolutional network are too large for the allocator to reuse.
ROWS_PER_CALL = 128


class Diagnostic(TrainerHooks):
    """A callback that reads the network on a fixed probe. A plugin writes :meth:`measure`, and nothing else need be.

    This class keeps the schedule, draws the probe, switches to eval mode and back, restores every random number
    generator, keeps DDP ranks in step, stores the history in checkpoints, and logs it.

    Args:
        probe: ``(x, y)``, ``x`` alone, or a dataset. By default a sample of the run's own data, seeded by index.
        probe_size: The size of that sample.
        split: Where the sample comes from, ``"train"`` or ``"val"``.
        every_n_epochs: Read after this many epochs.
        every_n_steps: Read after this many optimizer steps instead.
        schedule: ``"log"`` for twenty readings a decade of steps, or a list of steps.
        unpack: ``batch -> (x, y)``, for batches whose parts cannot be inferred.
        forward: ``(model, x) -> output``, for models that are not simply called on ``x``.
        target: ``x -> y``, for data with no labels.
        name: The prefix of the logged keys.
        strict: Raise, rather than warn, when a reading fails in mid-run.

    >>> class OutputSize(Diagnostic):
    ...     def measure(self, model, probe):
    ...         return {"largest": self.outputs(model, probe.x).abs().max()}
    >>> OutputSize().read(torch.nn.Identity(), torch.tensor([[1.0], [-3.0]]))["largest"]
    3.0
    """

    kind: ClassVar[str] = "plugin"
    default_name: ClassVar[str | None] = None  # None takes the class's name, in snake case
    default_probe_size: ClassVar[int] = 256
    default_split: ClassVar[str] = "train"
    steps_draw_random_numbers = True  # False saves restoring the generators around per-step work

    def __init__(
        self,
        *,
        probe: Any = None,
        probe_size: int | None = None,
        split: Literal["train", "val"] | None = None,
        every_n_epochs: int | None = 1,
        every_n_steps: int | None = None,
        schedule: Literal["log"] | Sequence[int] | None = None,
        unpack: Unpack | None = None,
        forward: Forward | None = None,
        target: Target | None = None,
        name: str | None = None,
        strict: bool = False,
    ) -> None:
        when = Schedule(every_n_epochs, every_n_steps, schedule)
        self.options = Options(probe, probe_size, split, when, unpack, forward, target, name, strict)
        super().__init__(Record(name or self.default_name or default_name_of(type(self)), self.kind))

    # What a plugin writes

    def measure(self, model: nn.Module, probe: Probe) -> dict[str, Any]:
        """One reading: numbers, strings, tensors or arrays by name.

        It is called on every rank with the whole probe, in eval mode, with rank 0's buffers and with gradients off.
        """
        raise NotImplementedError(f"{type(self).__name__} must define measure(self, model, probe).")

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        """Set up for a run, or again for a resumed one. An error here stops the run before its first step."""

    def choose_probe(self, data: RunData) -> Probe:
        """The probe, where the user gave none."""
        return data.sample(self.options.split, self.default_split, self.options.probe_size, self.default_probe_size)

    def before_batch(self, model: nn.Module, batch: Any, batch_idx: int) -> None:
        """Work on this rank's training batch. It sees the random numbers that the network is about to see."""

    def step_tensors(self) -> Sequence[Tensor]:
        """Tensors to average over ranks, in place, before :meth:`after_step`. Every rank must give the same shapes."""
        return ()

    def after_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Work after each optimizer step that is really taken, while its learning rate and gradients are in place."""

    def get_state(self) -> dict[str, Any]:
        """What a resumed run needs besides the history."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what :meth:`get_state` gave, with its tensors on the CPU. It is called after :meth:`prepare`."""

    def scalars(self, reading: Reading) -> dict[str, float]:
        """What to log under ``name/``: by default every number in the reading. Only finite values are sent."""
        return {key: v for key, v in reading.items() if isinstance(v, int | float) and key not in ("step", "epoch")}

    def figure(self) -> Figure | None:
        """A figure of the plugin's own, for wandb and the report."""
        return None

    # What a plugin may call

    @property
    def trainer(self) -> pl.Trainer | None:
        """The Trainer, while one is running."""
        return self._reader.trainer

    @property
    def run_data(self) -> RunData | None:
        """The Trainer's data, while one is running."""
        return self._reader.data

    def call(self, model: nn.Module, x: Tensor) -> Tensor:
        """The model's output for ``x``, through the user's ``forward`` if there is one. It can be differentiated."""
        try:
            with self._reader.run_dtype():
                return call_model(model, x, self.options.forward)
        except (RuntimeError, TypeError, IndexError) as error:
            if self.history or isinstance(error, torch.OutOfMemoryError):
                raise
            raise CallError(
                f"{type(self).__name__} could not call the model on inputs of shape {tuple(x.shape)} and {x.dtype} "
                f"({error}). If it takes something else, pass forward=lambda model, x: ..., or unpack=, or probe=."
            ) from error

    def outputs(self, model: nn.Module, x: Tensor, *, flatten: bool = True) -> Tensor:
        """The outputs for all of ``x``, (n, outputs), computed in chunks and with the rows split over ranks."""

        def in_chunks(rows: Tensor, offset: int) -> Tensor:
            return torch.cat([self.call(model, chunk) for chunk in rows.split(ROWS_PER_CALL)])

        output = self.map_rows(in_chunks, x)
        return output.reshape(len(x), -1) if flatten else output

    def map_rows(self, function: Callable[[Tensor, int], Rows], x: Tensor) -> Rows:
        """Run ``function(rows, offset)`` on this rank's share of ``x``, and return the results for all of ``x``.

        The function gives a tensor, or a dict of them, with one row for each of its rows. ``offset`` is the index of
        the first of them. Every rank must make the same calls.
        """
        return self._reader.ranks.map_rows(function, x)

    def loss(self, model: nn.Module, probe: Probe) -> Tensor:
        """The module's own ``training_step`` loss, with gradients to its parameters and with nothing logged.

        The batch is the probe where the user gave one, and otherwise as many points of the training data.
        """
        if not hasattr(model, "training_step"):
            raise ValueError(f"{type(self).__name__} needs a loss, and {type(model).__name__} has no training_step.")
        if not getattr(model, "automatic_optimization", True):
            raise ValueError(
                f"{type(self).__name__} cannot take the loss under manual optimisation, where training_step changes "
                "the weights. Remove this callback, or use automatic optimisation."
            )
        batch = self._reader.loss_batch(probe)
        with torch.enable_grad(), self._reader.run_dtype():
            loss = training_loss(silent_copy(model, share_parameters=True), batch)
        if loss is None:
            raise ValueError("training_step returned no loss for the probe. Pass a probe= that it does not skip.")
        return loss

    @contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Treat a second model, such as a teacher or a twin, as the network is treated during :meth:`measure`."""
        with untouched(model):
            self._reader.ranks.adopt_first_buffers(model)
            yield

    def note(self, text: str) -> None:
        """Record an assumption that failed. It is shown once as a warning, and in the report."""
        notes = self.context.setdefault("notes", [])
        if text not in notes:
            notes.append(text)
            if self._reader.ranks.rank == 0:
                warnings.warn(f"{self.name}: {text}", stacklevel=2)

    # What a user calls

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def history(self) -> list[Reading]:
        """One dict per reading, with ``step`` and ``epoch``: the optimizer steps and the epochs completed."""
        return self.record.history

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The ``step``, ``epoch`` and ``error`` of each reading that failed."""
        return self.record.failures

    @property
    def context(self) -> dict[str, Any]:
        """What holds for the whole run. It is stored with the history."""
        return self.record.context

    def read(self, model: nn.Module, probe: Any = None) -> Reading:
        """Take one reading with no Trainer, on ``probe`` or the constructor's. The history is left alone."""
        detached = object.__new__(type(self))
        vars(detached).update(vars(self))
        detached._record, detached._reader = Record(self.name, self.kind), Reader()
        detached._reader.choose_probe(detached, model, self.options.probe if probe is None else probe)
        detached._reader.prepare(detached, model)
        return detached._reader.read(
            detached, model, getattr(model, "global_step", 0), getattr(model, "current_epoch", 0)
        )

    def plot(self) -> dict[str, Figure]:
        """The figures of the history so far, by name. ``figure.savefig("x.pdf")`` saves one for a paper."""
        own = self.figure() if self.history else None
        return report.figures(self.record) | ({} if own is None else {"figure": own})

    def table(self) -> "DataFrame":
        """The history, with one row for each reading."""
        return report.table(self.record)
