"""Taking a reading under the conditions that leave the run exactly as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from lfp_lightning.callbacks.engine.caller import Caller
from lfp_lightning.callbacks.engine.plain import to_plain
from lfp_lightning.callbacks.engine.plugin import Plugin
from lfp_lightning.callbacks.engine.probing import given_probe, observed_probe
from lfp_lightning.callbacks.engine.ranks import Ranks
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.core.calling import device_of
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.sharding import is_sharded, whole
from lfp_lightning.core.structures import tensors_in
from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.observation import ProbeChanged
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import has_training_step, run_step
from lfp_lightning.observing.term import Term
from lfp_lightning.record import Reading

# A stream's batches cannot be drawn again on resume, so they are written into checkpoints, up to this many values.
_LARGEST_STORED_PROBE = 1 << 20


def _keep_plain(context: dict[str, Any]) -> None:
    """Convert in place. A value that cannot be stored is gone before the error is raised, so checkpoints stay sound."""
    for key in list(context):
        context[key] = to_plain(context.pop(key), f"context[{key!r}]")


def _size(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else float(tensor.cpu().abs().double().nan_to_num(0, 0, 0).sum())


class Reader:
    """A diagnostic's probe, and its access to one Trainer or to none.

    Attributes:
        stored_probe: What a resumed run needs to read the same points, or to know that it does not.
    """

    probe: Probe

    def __init__(self, diagnostic: Plugin, trainer: pl.Trainer | None = None) -> None:
        self._diagnostic, self.trainer = diagnostic, trainer
        self.ranks = Ranks()
        if trainer is not None:
            self.ranks = Ranks(trainer.global_rank, trainer.world_size, sharded=is_sharded(trainer.lightning_module))
        self.data = None if trainer is None else RunData(trainer, diagnostic.options, self.ranks)
        self.caller = Caller(diagnostic.options, trainer, self.ranks)
        self.stored_probe: dict[str, Any] = {}
        self._loss_batch: Any = None
        self._unchecked = False

    @contextmanager
    def guarded(self, model: nn.Module, weights: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        """Eval mode, no gradients, full precision, eager code and fixed seeds; an error is raised on every rank.

        ``weights`` are parameters and buffers, by name, that the model has for as long as this lasts.
        """
        device = device_of(model)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.compiler.set_stance("force_eager"),
            self.ranks.together(),
            untouched(model) as snapshot,
            borrowed_randomness(0, device, snapshot.generators),
        ):
            for name, tensor in (*model.named_parameters(), *model.named_buffers()) if weights else ():
                if weights and name in weights and weights[name].shape == tensor.shape:
                    tensor.detach().copy_(weights[name])
            self.ranks.adopt_first_buffers(model)
            yield

    def set_up(
        self,
        model: nn.Module,
        given: Any,
        resumed: Mapping[str, Any] | None,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Fix the probe, which is ``given`` or else a sample of the run's data, and let the diagnostic prepare."""
        diagnostic, stored = self._diagnostic, resumed["probe"] if resumed else {}
        if self.data is not None:
            self.data.served.update(stored.get("served", {}))
            self.data.default_size = stored.get("size", diagnostic.record.context.get("probe_size") if stored else None)
            self.caller.batch = self.data.first_batch
        with self.guarded(model, weights):
            with self.caller.run_dtype():
                if given is not None:
                    probe = given_probe(given, model, diagnostic.options, diagnostic.default_probe_size)
                elif self.data is not None:
                    probe = diagnostic.choose_probe(self.data)
                else:
                    raise UsageError(
                        "With no Trainer there is no data to sample. Pass a probe: (x, y), x, or a dataset."
                    )
            if probe.observation is None:
                probe = Probe(*self.ranks.from_first((probe.x, probe.y, probe.source)))
            self._use(probe, model)
            self._compare_with(stored)
            diagnostic.prepare(model, self.probe)
            if resumed and resumed["state"] is not None:
                diagnostic.set_state(resumed["state"])
            _keep_plain(diagnostic.record.context)

    def _use(self, probe: Probe, model: nn.Module) -> None:
        diagnostic = self._diagnostic
        self.probe = probe.for_model(model).labelled_by(diagnostic.options.target)
        self.caller.adopt(self.probe)
        for note in probe.observation.notes if probe.observation else ():
            diagnostic.note(note)
        diagnostic.record.context.update(probe_source=probe.source, probe_size=len(probe.x))

    def _compare_with(self, stored: Mapping[str, Any]) -> None:
        x, source = self.probe.x, self.probe.source
        now: dict[str, Any] = {"checksum": _size(x.flatten()[::97]), "inputs": _size(x), "targets": _size(self.probe.y)}
        if any(abs(stored[key] - now[key]) > 1e-6 * abs(stored[key]) for key in now if key in stored):
            self._diagnostic.note(
                "The data changed across a resume or a second fit, so later readings are on another probe than "
                "earlier ones."
            )
        elif "served" in stored:
            self._diagnostic.note("The data is a stream, so readings stay on the batches from before the resume.")
        if self.data is not None and source in self.data.served and self.data.is_stream(source):
            batches = self.data.served[source]
            if sum(tensor.numel() for tensor in tensors_in(batches)) <= _LARGEST_STORED_PROBE:
                with suppress(ValueError):  # Batches of the user's own classes cannot go into a checkpoint.
                    now["served"] = {source: to_plain(batches, "The probe", exactly=True)}
        self.stored_probe = now | {"size": self.data and self.data.default_size}

    def read(
        self, model: nn.Module, step: int, epoch: int, weights: Mapping[str, Tensor] | None = None
    ) -> Reading | None:
        diagnostic = self._diagnostic
        with self.guarded(model, weights):
            broken = next((name for name, weight in model.named_parameters() if not _is_finite(weight)), None)
            if broken is not None:
                raise FloatingPointError(f"the weights hold NaN or infinity, first in {broken}. Training has diverged")
            self._unchecked = self.caller.is_proven
            try:
                measured = diagnostic.measure(model, self.probe)
            except ProbeChanged:
                self._observe_again(model)
                measured = diagnostic.measure(model, self.probe)
            if measured is None and self.caller.is_proven:
                return None
            if not isinstance(measured, Mapping) or not all(isinstance(key, str) for key in measured):
                raise UsageError(f"{type(diagnostic).__name__}.measure must return a dict with text keys.")
            _keep_plain(diagnostic.record.context)
            self.caller.is_proven, when = True, {"step": step, "epoch": epoch}
            return when | to_plain(measured, "The reading", unwrap_scalars=True) | when

    def _observe_again(self, model: nn.Module) -> None:
        probe, diagnostic = self.probe, self._diagnostic
        assert probe.observation is not None
        diagnostic.note(
            "The step's inputs, targets or terms for the same batches change during training, so each reading is of "
            "those that the step made at the time."
        )
        with self.caller.run_dtype():
            self._use(observed_probe(model, probe.observation.batches, len(probe.x), probe.source), model)
        if not diagnostic.follows_steps:  # whose state must not start again
            diagnostic.prepare(model, self.probe)

    def terms(self, model: nn.Module, probe: Probe) -> list[Term]:
        """The first call in a reading also checks that the probe still stands for what the step does."""
        check, self._unchecked = self._unchecked and probe is self.probe, False
        return self.caller.terms(model, probe, check=check)

    def loss(self, model: nn.Module, probe: Probe) -> Tensor:
        name = type(self._diagnostic).__name__
        if not has_training_step(model):
            raise NotApplicableError(f"{name} needs a loss, and {type(model).__name__} has no training_step.")
        batch = self._batch_for_loss(probe)
        with torch.enable_grad(), self.caller.run_dtype(), rehearsal(model, hooks=False):
            loss = run_step(model, batch)
        if loss is None:
            raise NotApplicableError("training_step gave no loss for the probe. Pass a probe= that it does not skip.")
        return loss

    def _batch_for_loss(self, probe: Probe) -> Any:
        if self.data is None or probe.source == "given":
            if probe.observation is not None and len(probe.observation.batches) == 1:
                return probe.observation.batches[0]
            return probe.x if probe.y is None else (probe.x, probe.y)
        if self._loss_batch is None:
            self._loss_batch = self.data.batch(len(probe.x))
        return self._loss_batch


def _is_finite(weight: Tensor) -> bool:
    """A finite sum settles it in one pass, and with no copy of the weight's size."""
    return bool(whole(weight.sum()).isfinite() or whole(weight).isfinite().all())
