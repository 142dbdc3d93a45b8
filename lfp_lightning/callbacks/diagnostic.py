"""The base class of every diagnostic, built in or not: what a plugin writes, and what it may call."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from lfp_lightning import report
from lfp_lightning.callbacks.handoff import Handoff
from lfp_lightning.callbacks.keeper import Keeper
from lfp_lightning.callbacks.lightning.hooks import TrainerHooks
from lfp_lightning.callbacks.pickles import VERSION, VERSION_KEY, upgraded
from lfp_lightning.core.calling import Forward
from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.core.unpacking import Unpack
from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import has_training_step, run_step
from lfp_lightning.observing.term import Term
from lfp_lightning.record import Failure, Reading, Record, State
from lfp_lightning.watching.caller import Caller
from lfp_lightning.watching.closing import Closing
from lfp_lightning.watching.member import Member
from lfp_lightning.watching.options import Options, default_name_of, spell_out_options
from lfp_lightning.watching.plain_loop import PlainLoop
from lfp_lightning.watching.probe import Probe, Target
from lfp_lightning.watching.ranks import Ranks, Rows
from lfp_lightning.watching.run_data import RunData
from lfp_lightning.watching.schedule import Schedule
from lfp_lightning.watching.sight import Sight
from lfp_lightning.watching.watch import Watch

if TYPE_CHECKING:
    from pandas import DataFrame


class Diagnostic(TrainerHooks):
    """A callback that reads the network on a fixed probe. A plugin writes :meth:`measure`, and nothing else need be.

    The run's Watch keeps the schedule, draws the probe, switches to eval mode and back, restores every random number
    generator, keeps DDP ranks in step, and logs the readings. The history is stored in checkpoints.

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
    informs_verdict: ClassVar[bool] = False  # True reads it, under a budget, at steps that no clock has a say in
    stands_down_on_errors: ClassVar[bool] = False  # True warns, rather than raises, if its own code fails at the start
    reads_sharded_models: ClassVar[bool] = False  # True if it only calls the model, and alike on every rank
    sees_skipped_steps = False  # True saves a wait for the device, where a fused optimizer's step may be skipped there
    steps_draw_random_numbers = True  # False saves restoring the generators around per-step work
    _working: ClassVar[tuple[str, ...]] = ()  # the attributes that a run builds anew, and a pickle leaves out

    def __init__(
        self,
        *,
        probe: object = None,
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
        when = every_n_epochs, every_n_steps, schedule
        self.options = Options(probe, probe_size, split, *when, unpack, forward, target, name, strict, budget)
        record: Record = Record(name or self.default_name or default_name_of(type(self)), self.kind)
        self._keeper = Keeper(self, self._when, record)

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            spell_out_options(cls, Diagnostic)

    # What a plugin writes

    def measure(self, model: nn.Module, probe: Probe) -> Mapping[str, object] | None:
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

    def before_batch(self, model: nn.Module, batch: object, batch_idx: int) -> None:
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
        for name in self._working:
            vars(self).pop(name, None)

    def get_state(self) -> State:
        """What a resumed run needs besides the history."""
        return {}

    def set_state(self, state: State) -> None:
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
        return getattr(self._keeper.member and self._member.loop, "trainer", None)

    @property
    def run_data(self) -> RunData | None:
        """The run's data, while one is under way."""
        member = self._keeper.member
        return member.data if member and member.data.exists else None

    def terms(self, model: nn.Module, probe: Probe) -> list[Term]:
        """What the loss compares, over the whole probe: one :class:`Term` for each of its parts, the main one first.

        The list is empty where the loss could not be read, or the user's points have no targets.
        """
        member = self._keeper.member
        if member and member.sight and probe is member.sight.probe:
            return member.sight.look_anew(model).terms
        return self._caller(model).look(model, probe).terms

    def steps(self, model: nn.Module, probe: Probe) -> Iterator[Step]:
        """The training step on each of the probe's batches: its ``loss`` and ``terms``, with gradients to the weights.

        Raises:
            NotApplicableError: If the user paired the points, so that there are no batches.
        """
        if probe.observation is None:
            raise NotApplicableError("The training step needs real batches. Leave out unpack=, forward= and (x, y).")
        steps = probe.observation.steps(model)
        while True:
            with self._caller(model).precision():
                step = next(steps, None)
            if step is None:
                return
            yield step

    def bind(self, model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The network as a function of inputs like ``x``, with the other arguments of those rows, such as masks."""
        return self._caller(model).bind(model, x)

    def call(self, model: nn.Module, x: Tensor) -> Tensor:
        """The network's output for ``x``, called as the step calls it or by ``forward``. It can be differentiated."""
        return self.bind(model, x)(x)

    def outputs(self, model: nn.Module, x: Tensor, *, flatten: bool = True) -> Tensor:
        """The outputs for all of ``x``, (n, outputs), computed in chunks and with the rows split over ranks."""
        output = self._caller(model).outputs(model, x)
        return output.reshape(len(x), -1) if flatten else output

    def map_rows(self, function: Callable[[Tensor, int], Rows], x: Tensor) -> Rows:
        """Run ``function(rows, offset)`` on this rank's share of ``x``, and return the results for all of ``x``.

        The function gives a tensor, or a dict of them, with one row for each of its rows. ``offset`` is the index of
        the first of them. Every rank must make the same calls.
        """
        return self._ranks.map_rows(function, x)

    def loss(self, model: nn.Module, probe: Probe) -> Tensor:
        """The module's own ``training_step`` loss, with gradients to its parameters and with nothing logged.

        The batch is the probe where the user gave one, and otherwise as many points of the training data.
        """
        if not has_training_step(model):
            name = type(self).__name__
            raise NotApplicableError(f"{name} needs a loss, and {type(model).__name__} has no training_step.")
        batch: object = probe.x if probe.y is None else (probe.x, probe.y)
        if self.run_data is not None and probe.source != "given":
            batch = self.run_data.batch(len(probe.x))
        elif probe.observation is not None and len(probe.observation.batches) == 1:
            batch = probe.observation.batches[0]
        with torch.enable_grad(), self._caller(model).precision(), rehearsal(model, hooks=False):
            loss = run_step(model, batch)
        if loss is None:
            raise NotApplicableError("training_step gave no loss for the probe. Pass a probe= that it does not skip.")
        return loss

    @contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Treat a second model, such as a teacher or a twin, as the network is treated during :meth:`measure`."""
        with untouched(model):
            self._ranks.adopt_first_buffers(model)
            yield

    def affords(self, seconds: float) -> bool:
        """Whether the budget has room for that much more work now. Every rank must ask, and gets the same answer."""
        return self.options.budget is None or self.run_data is None or self._member.budget.affords(seconds)

    def note(self, text: str) -> None:
        """Record an assumption that failed. It is shown once as a warning, and in the report."""
        notes = self.context.setdefault("notes", [])
        if text not in notes:
            notes.append(text)
            if self._keeper.member is None or self._member.loop.speaks:
                warnings.warn(f"{self.name}: {text}", stacklevel=2)

    # What a user calls

    @property
    def record(self) -> Record:
        """The history, context and failures together, as the report takes them."""
        return self._keeper.record

    @property
    def saved_state(self) -> State | None:
        """What :meth:`get_state` gave at the end of the last run, or in the checkpoint that was loaded."""
        return self._keeper.saved_state

    @property
    def follows_steps(self) -> bool:
        """Whether the diagnostic has per-step work."""
        names = ("before_batch", "before_step", "after_step")
        return any(getattr(type(self), name) is not getattr(Diagnostic, name) for name in names)

    @property
    def needs_batches(self) -> bool:
        """Whether it works on each training batch, which a plain loop does not show."""
        return type(self).before_batch is not Diagnostic.before_batch

    @property
    def name(self) -> str:
        """The prefix of its logged keys."""
        return self.record.name

    @property
    def history(self) -> list[Reading]:
        """One dict per reading, with ``step`` and ``epoch``: the optimizer steps and the epochs completed."""
        return self.record.history

    @property
    def failures(self) -> list[Failure]:
        """The ``step``, ``epoch``, ``error`` and ``cause`` of each reading that failed."""
        return self.record.failures

    @property
    def context(self) -> dict[str, Any]:
        """What holds for the whole run. It is stored with the history."""
        return cast(dict[str, Any], self.record.context)

    def read(self, model: nn.Module, probe: object = None) -> Reading:
        """Take one reading with no Trainer, on ``probe`` or the constructor's. The history is left alone."""
        detached, loop = object.__new__(type(self)), PlainLoop(model)
        vars(detached).update(vars(self))
        detached._keeper = Keeper(detached, self._when, Record(self.name, self.kind))
        loop.step, loop.trains = getattr(model, "global_step", 0), False
        detached._keeper.join(watch := Watch(loop, Closing(), getattr(model, "current_epoch", 0)), resume=False)
        return watch.read_once(detached._member, self.options.probe if probe is None else probe)

    def plot(self) -> dict[str, Figure]:
        """The figures of the history so far, by name. ``figure.savefig("x.pdf")`` saves one for a paper."""
        own = self.figure() if self.history else None
        return report.figures(self.record) | ({} if own is None else {"figure": own})

    def table(self) -> "DataFrame":
        """The history, with one row for each reading."""
        return report.table(self.record)

    # What lasts

    def _when(self) -> Schedule:
        return self.options.when()

    @property
    def _member(self) -> Member:
        assert self._keeper.member is not None, "This may be called only during a run, or in read()."
        return self._keeper.member

    @property
    def _sight(self) -> Sight:
        """The probe that it shares with the run's other diagnostics."""
        assert self._member.sight is not None
        return self._member.sight

    @property
    def _ranks(self) -> Ranks:
        return Ranks() if self._keeper.member is None else self._member.loop.ranks

    def _caller(self, model: nn.Module) -> Caller:
        member = self._keeper.member
        return member.sight.caller if member and member.sight else Caller(self.options, PlainLoop(model))

    def __getstate__(self) -> State:
        keeper = self._keeper
        own = {name: value for name, value in super().__getstate__().items() if name not in self._working}
        kept = keeper.record, keeper.progress, keeper.is_named, keeper.handoff.address
        return own | {VERSION_KEY: VERSION, "options": vars(self.options).copy(), "_keeper": kept}

    def __setstate__(self, state: State) -> None:
        if isinstance(state.get("_keeper"), Keeper):  # A subclass has a `__getstate__` of its own.
            vars(self).update(state)
            return
        state = upgraded(state, is_built_in=self.kind != "plugin")
        vars(self).update({name: value for name, value in state.items() if name != VERSION_KEY})
        record, progress, is_named, address = state["_keeper"]
        self.options = Options(**state["options"])
        self._keeper = Keeper(self, self._when, record, progress, is_named)
        self._keeper.handoff = Handoff(address)
