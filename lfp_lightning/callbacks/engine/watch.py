"""One diagnostic's course through one run: when it starts, when it reads, and what becomes of a reading."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_warn
from torch import Tensor

from lfp_lightning.callbacks.engine.compatibility import check_strategy, has_lazy_layers
from lfp_lightning.callbacks.engine.failures import Failures
from lfp_lightning.callbacks.engine.monitors import Monitors
from lfp_lightning.callbacks.engine.plain import to_plain
from lfp_lightning.callbacks.engine.plugin import Plugin
from lfp_lightning.callbacks.engine.publisher import Publisher
from lfp_lightning.callbacks.engine.reader import Reader
from lfp_lightning.callbacks.engine.run_length import planned_steps
from lfp_lightning.callbacks.engine.stepper import Stepper
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.sharding import whole
from lfp_lightning.record import Reading

_COSTLY, _NOTICEABLE_SECONDS = 0.25, 1.0


class Watch:
    """Every rank makes the same decisions here, because they depend only on the Trainer's counters."""

    def __init__(
        self, diagnostic: Plugin, trainer: pl.Trainer, reader: Reader, progress: dict[str, Any] | None
    ) -> None:
        self._diagnostic, self._trainer, self._reader, self._resumed = diagnostic, trainer, reader, progress
        assert reader.data is not None
        self._data, self._model, self._history = reader.data, trainer.lightning_module, diagnostic.record.history
        self._publisher = Publisher(trainer)
        self._monitors = Monitors(trainer, diagnostic.record.name)
        self._failures = Failures(diagnostic, trainer)
        self._failures.stood_down = bool(progress and progress["stopped"])
        self._budget, self._set_up_seconds = diagnostic.options.budget, 0.0
        self._budget.start(trainer.global_step, self._end(), diagnostic.fewest_readings)
        self._stepper: Stepper | None = None
        self._previous_step = trainer.global_step
        self._attempted_step: int | None = None
        self._closing_step: int | None = None
        self._begun = False
        # While a stream's batches are being collected: the step, epoch and weights that the first reading is of.
        self._start: tuple[int, int, dict[str, Tensor]] | None = None
        self._weights_read: Tensor | None = None
        if self._history or self._failures.stood_down:
            self._inform_monitors(self._history[-1] if self._history else None)

    def progress(self) -> dict[str, Any] | None:
        """What a later run needs to go on from here.

        ``stopped`` says that the diagnostic has stood down, or that its per-step work has failed and is behind the
        network's, so nothing more is read. ``closing_step`` marks a reading taken only because training ended there.
        """
        if not self._begun:
            return self._resumed
        state, stopped = None, self._failures.stood_down or (self._stepper is not None and self._stepper.spoiled)
        with self._failures.forgiven("Its state could not be saved, so a resumed run will take no readings"):
            state = None if stopped else self._plain_state()
        return {
            "step": self._trainer.global_step,
            "trained": self._trainer.state.fn == "fit",
            "closing_step": self._closing_step,
            "stopped": state is None,
            "probe": self._reader.stored_probe,
            "state": state,
        }

    def _plain_state(self) -> dict[str, Any]:
        return to_plain(self._diagnostic.get_state(), f"The state of {self._diagnostic.record.name}")

    # Starting

    def begin(self) -> None:
        """Set up and take the first reading, which tests the whole configuration."""
        step, epochs, failures = self._trainer.global_step, self._failures.epochs, self._failures
        self._begun, self._attempted_step = True, step
        if failures.stood_down:
            return
        error = self._try_to_start(step, epochs, None)
        can_wait = self._trainer.state.fn == "fit" and self._resumed is None and not self._diagnostic.follows_steps
        if (
            can_wait
            and self._data.is_waiting
            and not (error and self._data.served[self._source] and failures.stops_the_start(error))
        ):
            tensors = [(name, p) for name, p in self._model.named_parameters() if p.requires_grad]
            tensors += self._model.named_buffers()  # type: ignore[arg-type]
            self._start = step, epochs, {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors}
        else:
            self._started(error)

    @property
    def _source(self) -> str:
        return self._diagnostic.options.split or "train"

    def _try_to_start(self, step: int, epochs: int, weights: dict[str, Tensor] | None) -> Exception | None:
        reader = self._reader
        try:
            check_strategy(self._trainer, reads_sharded_models=self._diagnostic.reads_sharded_models)
            reader.set_up(self._model, self._diagnostic.options.probe, self._resumed, weights)
            if self._resumed is None:
                self._history[:] = filter(None, [reader.read(self._model, step, epochs, weights)])
                self._plain_state()  # a state that cannot be stored is better found now than at the first checkpoint
        except Exception as error:
            self._history[:] = self._history if self._resumed else []
            return error
        return None

    def _started(self, error: Exception | None, *, late: bool = False) -> None:
        if error is not None:
            self._failures.record(error, "It could not start", for_good=True, at_start=not late)
            self._inform_monitors(None)
            return
        if self._diagnostic.follows_steps:
            self._stepper = Stepper(self._diagnostic, self._trainer, self._reader.ranks)
        if self._resumed is None:
            self._publish(self._history[-1], at_start=not late)
        else:
            self._reader.caller.is_proven = True
            if self._history[-1]["step"] == self._resumed["closing_step"]:
                self._history.pop()  # the uninterrupted run would not have read there

    def _start_on_collected_batches(self, *, last_chance: bool = False) -> None:
        """Start again, on all that a stream has served by now, and with the weights of the first reading."""
        if self._start is not None and (self._data.served[self._source] or last_chance):
            (step, epochs, weights), self._start = self._start, None
            self._history.clear()
            self._diagnostic.record.context.clear()
            self._reader.caller.is_proven = False
            self._started(self._try_to_start(step, epochs, weights), late=True)

    # The run's events

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._failures.epochs = self._trainer.current_epoch
        if not self._begun or self._start is not None:
            self._data.serve("train", batch)
        # A reading would initialise lazy layers otherwise than training does, so it waits for the first step.
        if not self._begun and not has_lazy_layers(self._model):
            self._data.first_batch = batch
            with self._budget.spending():
                self.begin()
            self._set_up_seconds = self._budget.spent
        if self._stepper is not None:
            self._stepper.before_batch(batch, batch_idx)

    def before_held_out_batch(self, batch: Any) -> None:
        if self._start is not None or self._trainer.state.fn != "fit":
            self._data.serve("val", batch, every=not self._begun)

    def after_batch(self, batch_idx: int) -> None:
        """Epochs are read here, on their last batch, so that validation, monitors and checkpoints all come after."""
        trainer, step = self._trainer, self._trainer.global_step
        if self._reader.ranks.size == 1:
            self._check_steps()
        if trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches:
            self.after_epoch()
        if self._is_due(self._previous_step, None) or self._monitors.look_at(step):
            self._read()
        elif step == trainer.max_steps or self._failures.epochs == trainer.max_epochs:
            self._read_for_the_end()
        self._previous_step = step

    def before_validation(self) -> None:
        if self._monitors:
            self._read()

    def after_validation(self) -> None:
        if self._start is not None and self._source == "val":
            self._read()

    def after_epoch(self) -> None:
        self._failures.epochs = self._trainer.current_epoch + 1
        if self._monitors or self._is_due(self._trainer.global_step, self._failures.epochs):
            self._read()

    def after_training(self) -> None:
        self._check_steps()
        self._start_on_collected_batches(last_chance=True)
        self._read_for_the_end()

    def finish(self) -> None:
        """After every callback's and the module's own end of training, which may put averaged weights in place."""
        history, weights = self._history, self._weights_read
        is_last = history and history[-1]["step"] == self._trainer.global_step and not self._failures.stood_down
        if is_last and weights is not None and not torch.equal(weights, self._weight_sums()):
            change = "The weights were replaced after the last step, as weight averaging does. The last reading is of"
            if self._diagnostic.follows_steps:
                self._diagnostic.note(f"{change} those that training reached, and not of those that were returned.")
            else:
                self._diagnostic.note(f"{change} those that were returned.")
                self._attempted_step = None
                history.pop()
                self._read()
        if self._begun:
            self._writing(self._publish_the_end)

    def _publish_the_end(self) -> None:
        if self._history:
            self._publisher.figures(self._diagnostic.record, self._diagnostic.figure, last=True)
        self._publisher.findings(self._diagnostic.record)

    def release(self) -> None:
        if self._stepper is not None:
            self._failures.stood_down |= self._stepper.spoiled
            self._stepper.remove()
            self._stepper = None

    # Readings

    def _is_due(self, previous_step: int, finished_epoch: int | None) -> bool:
        step = self._trainer.global_step
        due = self._diagnostic.options.schedule.due(previous_step, step, finished_epoch)
        return due and self._budget.grants(step, self._end(), self._reader.ranks)

    def _read_for_the_end(self) -> None:
        if self._attempted_step != self._trainer.global_step:
            self._closing_step = self._trainer.global_step
            self._read()

    def _read(self) -> None:
        budget, step = self._budget, self._trainer.global_step
        with budget.spending():
            self._start_on_collected_batches()
            if not self._begun or self._attempted_step == step or self._start is not None:
                return
            self._attempted_step = step
            self._take_reading(step)
        budget.plan(step, self._reader.ranks)
        if budget.share is None and not self._diagnostic.options.schedule.by_name:
            self._mention_cost(step)

    def _mention_cost(self, step: int) -> None:
        """Beside the whole planned run, since most schedules read early and then thin out."""
        seconds = self._budget.spent - self._set_up_seconds
        if seconds > _NOTICEABLE_SECONDS and seconds > _COSTLY * self._budget.whole_run(step, self._end()):
            self._set_up_seconds = math.inf  # so that this is said once
            rank_zero_warn(
                f"{self._diagnostic.record.name}: readings take over {_COSTLY:.0%} of this run's time, {seconds:.0f} s "
                "so far. Pass budget=0.05 to read only as often as 5% allows."
            )

    def _end(self) -> int | None:
        return planned_steps(self._trainer) if self._trainer.state.fn == "fit" else None

    def _take_reading(self, step: int) -> None:
        failures = self._failures
        self._check_steps()
        reading, failed = None, len(self._diagnostic.record.failures)
        if not failures.stood_down:
            with failures.forgiven("A reading failed"):
                reading = self._reader.read(self._model, step, failures.epochs)
        if failures.stood_down:
            self.release()
        if reading is not None:
            self._history.append(reading)
            self._weights_read = self._weight_sums()
        if reading is not None or failures.stood_down or len(self._diagnostic.record.failures) > failed:
            self._publish(reading)

    def _weight_sums(self) -> Tensor:
        with torch.no_grad():
            sums = [whole(weight.sum()).real.float() for weight in self._model.parameters() if weight.requires_grad]
        return torch.stack(sums).cpu() if sums else torch.empty(0)

    def _publish(self, reading: Reading | None, *, at_start: bool = False) -> None:
        diagnostic = self._diagnostic
        with self._publishing(at_start=at_start):
            scalars = self._inform_monitors(reading)
            if reading is not None and (findings := [asdict(finding) for finding in diagnostic.findings()]):
                diagnostic.record.context["findings"] = to_plain(findings, "A finding", unwrap_scalars=True)
            elif reading is not None:
                diagnostic.record.context.pop("findings", None)
            if reading is not None and self._trainer.is_global_zero:
                self._publisher.scalars(scalars, reading["step"])
                self._publisher.figures(diagnostic.record, diagnostic.figure)

    def _inform_monitors(self, reading: Reading | None) -> dict[str, float]:
        latest = self._diagnostic.scalars(self._history[-1]) if self._history else {}
        scalars = {f"{self._diagnostic.record.name}/{key}": float(value) for key, value in latest.items()}
        finite = {key: value for key, value in scalars.items() if reading is not None and math.isfinite(value)}
        self._monitors.update(finite, withheld=set(scalars if self._history else self._monitors.keys) - set(finite))
        return finite

    def _check_steps(self) -> None:
        if self._stepper is None or (self._stepper.error is None and self._reader.ranks.size == 1):
            return
        with self._failures.forgiven("Following the steps failed", for_good=True), self._reader.ranks.together():
            if self._stepper.error is not None:
                raise self._stepper.error
        if self._failures.stood_down:
            self.release()

    def _writing(self, work: Callable[[], None]) -> None:
        with self._publishing():
            if self._trainer.is_global_zero:
                work()

    @contextmanager
    def _publishing(self, *, at_start: bool = False) -> Iterator[None]:
        """Loggers and figures may draw random numbers, or fail on rank 0 alone."""
        with (
            self._failures.forgiven("Logging failed", at_start=at_start),
            self._reader.ranks.together(),
            borrowed_randomness(),
        ):
            yield
