"""The base class of every diagnostic, built in or not: what a plugin writes, and what it may call."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from lfp_lightning import report
from lfp_lightning.callbacks.engine.budget import Budget
from lfp_lightning.callbacks.engine.compatibility import AnyCallback, has_lazy_layers
from lfp_lightning.callbacks.engine.engine import Engine
from lfp_lightning.callbacks.engine.options import Options, default_name_of, spell_out_options
from lfp_lightning.callbacks.engine.ranks import Rows
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.engine.schedule import Schedule
from lfp_lightning.callbacks.probe import Probe, Target
from lfp_lightning.core.calling import Forward
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.unpacking import Unpack
from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.term import Term
from lfp_lightning.record import Reading, Record

if TYPE_CHECKING:
    from pandas import DataFrame


class Diagnostic(AnyCallback):
    """A callback that reads the network on a fixed probe. A plugin writes :meth:`measure`, and nothing else need be.

    This class keeps the schedule, draws the probe, switches to eval mode and back, restores every random number
    generator, keeps DDP ranks in step, stores the history in checkpoints, and logs it.

    Args:
        probe: ``(x, y)``, ``x`` alone, or a dataset. By default a few batches of the run's own data.
        probe_size: The size of that sample.
        split: Where the sample comes from, ``"train"`` or ``"val"``.
        every_n_epochs: Read after this many epochs.
        every_n_steps: Read after this many optimizer steps instead.
        schedule: ``"log"`` for twenty readings a decade of steps, or a list of steps.
        unpack: ``batch -> (x, y)``, in place of what the training step is seen to compare.
        forward: ``(model, x) -> output``, in place of the step's own call of the network.
        target: ``x -> y``, in place of the step's targets, such as a PINN's exact solution.
        name: The prefix of the logged keys.
        strict: Raise, rather than warn, when a reading fails or the model cannot be read.
        budget: The share of the training time that readings may take, such as 0.05. Others that are due are left out.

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
    fewest_readings: ClassVar[int] = 0  # that a run gets, whatever its budget
    stands_down_on_errors: ClassVar[bool] = False  # True warns, rather than raises, if its own code fails at the start
    reads_sharded_models: ClassVar[bool] = False  # True if it only calls the model, and alike on every rank
    sees_skipped_steps = False  # True saves a wait for the device, where a fused optimizer's step may be skipped there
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
        budget: float | None = None,
    ) -> None:
        when = Schedule(every_n_epochs, every_n_steps, schedule)
        self.options = Options(probe, probe_size, split, when, unpack, forward, target, name, strict, Budget(budget))
        self._engine = Engine(self, Record(name or self.default_name or default_name_of(type(self)), self.kind))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            spell_out_options(cls, Diagnostic)

    # What a plugin writes

    def measure(self, model: nn.Module, probe: Probe) -> Mapping[str, Any] | None:
        """One reading: numbers, strings, tensors or arrays by name. After the first, None stands for no reading.

        It is called on every rank with the whole probe, in eval mode, with rank 0's buffers and with gradients off.
        """
        raise NotImplementedError(f"{type(self).__name__} must define measure(self, model, probe).")

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        """Set up for a run, and again if it is resumed or its probe changes.

        An error here stops the run before its first step. A ``NotApplicableError`` makes the diagnostic stand down.
        """

    def choose_probe(self, data: RunData) -> Probe:
        """The probe, where the user gave none."""
        return data.sample(self.options.split, self.default_split, self.options.probe_size, self.default_probe_size)

    def before_batch(self, model: nn.Module, batch: Any, batch_idx: int) -> None:
        """Work on this rank's training batch. It sees the random numbers that the network is about to see."""

    def step_tensors(self) -> Sequence[Tensor]:
        """Tensors to average over ranks, in place, before each step. Every rank must give the same shapes."""
        return ()

    def before_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Work when the gradients are complete and clipped, just before the optimizer uses them."""

    def after_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Work after each optimizer step that is really taken, while its learning rate and gradients are in place."""

    def release(self) -> None:
        """Let go of whatever was kept for the run, such as tensors on its device."""

    def get_state(self) -> dict[str, Any]:
        """What a resumed run needs besides the history."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what :meth:`get_state` gave, with its tensors on the CPU. It is called after :meth:`prepare`."""

    def scalars(self, reading: Reading) -> dict[str, float]:
        """What to log under ``name/``: by default every number in the reading. Only finite values are sent."""
        return {key: v for key, v in reading.items() if isinstance(v, int | float) and key not in ("step", "epoch")}

    def findings(self) -> Iterable[report.Finding]:
        """Statements and advice for the report, from ``self.history``. They are asked for after each reading."""
        return ()

    def figure(self) -> Figure | None:
        """A figure of the plugin's own, for wandb and the report."""
        return None

    # What a plugin may call

    @property
    def trainer(self) -> pl.Trainer | None:
        """The Trainer, while one is running."""
        return self._engine.reader.trainer

    @property
    def run_data(self) -> RunData | None:
        """The Trainer's data, while one is running."""
        return self._engine.reader.data

    def terms(self, model: nn.Module, probe: Probe) -> list[Term]:
        """What the loss compares, over the whole probe: one :class:`Term` for each of its parts, the main one first.

        The list is empty where the loss could not be read, or the user's points have no targets.
        """
        return self._engine.reader.terms(model, probe)

    def steps(self, model: nn.Module, probe: Probe) -> Iterator[Step]:
        """The training step on each of the probe's batches: its ``loss`` and ``terms``, with gradients to the weights.

        Raises:
            NotApplicableError: If the user paired the points, so that there are no batches.
        """
        if probe.observation is None:
            raise NotApplicableError("The training step needs real batches. Leave out unpack=, forward= and (x, y).")
        steps = probe.observation.steps(model)
        while True:
            with self._engine.reader.caller.run_dtype():
                step = next(steps, None)
            if step is None:
                return
            yield step

    def bind(self, model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The network as a function of inputs like ``x``, with the other arguments of those rows, such as masks."""
        return self._engine.reader.caller.bind(model, x)

    def call(self, model: nn.Module, x: Tensor) -> Tensor:
        """The network's output for ``x``, called as the step calls it or by ``forward``. It can be differentiated."""
        return self.bind(model, x)(x)

    def outputs(self, model: nn.Module, x: Tensor, *, flatten: bool = True) -> Tensor:
        """The outputs for all of ``x``, (n, outputs), computed in chunks and with the rows split over ranks."""
        output = self._engine.reader.caller.outputs(model, x)
        return output.reshape(len(x), -1) if flatten else output

    def map_rows(self, function: Callable[[Tensor, int], Rows], x: Tensor) -> Rows:
        """Run ``function(rows, offset)`` on this rank's share of ``x``, and return the results for all of ``x``.

        The function gives a tensor, or a dict of them, with one row for each of its rows. ``offset`` is the index of
        the first of them. Every rank must make the same calls.
        """
        return self._engine.reader.ranks.map_rows(function, x)

    def loss(self, model: nn.Module, probe: Probe) -> Tensor:
        """The module's own ``training_step`` loss, with gradients to its parameters and with nothing logged.

        The batch is the probe where the user gave one, and otherwise as many points of the training data.
        """
        return self._engine.reader.loss(model, probe)

    @contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Treat a second model, such as a teacher or a twin, as the network is treated during :meth:`measure`."""
        with untouched(model):
            self._engine.reader.ranks.adopt_first_buffers(model)
            yield

    def affords(self, seconds: float) -> bool:
        """Whether the budget has room for that much more work now. Every rank must ask, and gets the same answer."""
        reader = self._engine.reader
        return reader.trainer is None or self.options.budget.affords(seconds, reader.trainer.global_step, reader.ranks)

    def note(self, text: str) -> None:
        """Record an assumption that failed. It is shown once as a warning, and in the report."""
        notes = self.context.setdefault("notes", [])
        if text not in notes:
            notes.append(text)
            if self._engine.reader.ranks.rank == 0:
                warnings.warn(f"{self.name}: {text}", stacklevel=2)

    # What a user calls

    @property
    def record(self) -> Record:
        """The history, context and failures together, as the report takes them."""
        return self._engine.record

    @property
    def saved_state(self) -> dict[str, Any] | None:
        """What :meth:`get_state` gave at the end of the last run, or in the checkpoint that was loaded."""
        return self._engine.saved_state

    @property
    def follows_steps(self) -> bool:
        """Whether the diagnostic has per-step work."""
        names = ("before_batch", "before_step", "after_step")
        return any(getattr(type(self), name) is not getattr(Diagnostic, name) for name in names)

    @property
    def name(self) -> str:
        """The prefix of its logged keys."""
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
        if has_lazy_layers(model):
            raise NotApplicableError("A reading would initialise the model's lazy layers. Pass it one batch first.")
        detached = object.__new__(type(self))
        vars(detached).update(vars(self))
        detached._engine = Engine(detached, Record(self.name, self.kind))
        reader = detached._engine.reader
        reader.set_up(model, self.options.probe if probe is None else probe, None)
        return reader.read(model, getattr(model, "global_step", 0), getattr(model, "current_epoch", 0)) or {}

    def plot(self) -> dict[str, Figure]:
        """The figures of the history so far, by name. ``figure.savefig("x.pdf")`` saves one for a paper."""
        own = self.figure() if self.history else None
        return report.figures(self.record) | ({} if own is None else {"figure": own})

    def table(self) -> "DataFrame":
        """The history, with one row for each reading."""
        return report.table(self.record)

    # What Lightning calls

    @property
    def state_key(self) -> str:
        return self._engine.state_key

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        self._engine.setup(stage, [one._engine for one in callbacks if isinstance(one, Diagnostic) and one is not self])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._engine.start_training(trainer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if watch := self._engine.watch:
            watch.after_batch(batch_idx)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Lightning also calls this when it stops in mid-epoch. Otherwise it catches epochs that the module cut short.
        if (watch := self._engine.watch) and not trainer.should_stop and trainer.global_step != trainer.max_steps:
            watch.after_epoch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if watch := self._engine.watch:
            watch.after_training()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._engine.start_evaluation(trainer)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (watch := self._engine.watch) and not dataloader_idx:
            watch.before_held_out_batch(batch)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._engine.end_evaluation()

    on_test_start, on_test_batch_start, on_test_end = on_validation_start, on_validation_batch_start, on_validation_end

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._engine.release()

    def state_dict(self) -> dict[str, Any]:
        return self._engine.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._engine.load_state_dict(state_dict)
