"""Taking a reading under the conditions that leave the run exactly as it was."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from torch import nn

from lfp_lightning.callbacks.engine.compatibility import check_materialised
from lfp_lightning.callbacks.engine.plain import to_plain
from lfp_lightning.callbacks.engine.ranks import Ranks
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.probe import Probe, as_probe, like_model
from lfp_lightning.core.randomness import borrowed_randomness, generators_in
from lfp_lightning.core.untouched import untouched
from lfp_lightning.record import Reading

if TYPE_CHECKING:
    from lfp_lightning.callbacks.diagnostic import Diagnostic

# A larger probe is drawn again on resume, by the same indices, rather than written into every checkpoint.
_LARGEST_STORED_PROBE = 1 << 20


def device_of(model: nn.Module) -> torch.device:
    return like_model(torch.empty(0), model).device


def _keep_plain(context: dict[str, Any]) -> None:
    """Convert in place. A value that cannot be stored is gone before the error is raised, so checkpoints stay sound."""
    for key in list(context):
        context[key] = to_plain(context.pop(key), f"context[{key!r}]")


class Reader:
    """A diagnostic's probe, and its access to one Trainer or to none."""

    probe: Probe

    def __init__(self, trainer: pl.Trainer | None = None, data: RunData | None = None) -> None:
        self.trainer, self.data = trainer, data
        self.ranks = Ranks() if trainer is None else Ranks(trainer.global_rank, trainer.world_size)
        self.stored_probe: dict[str, Any] = {}
        self._loss_batch: Any = None

    @contextmanager
    def guarded(self, model: nn.Module) -> Iterator[None]:
        """Eval mode, no gradients, full precision, eager code and fixed seeds; an error is raised on every rank."""
        device = device_of(model)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.compiler.set_stance("force_eager"),
            self.ranks.together(),
            borrowed_randomness(0, device, generators_in(model)),
            untouched(model),
        ):
            self.ranks.adopt_first_buffers(model)
            yield

    def run_dtype(self) -> AbstractContextManager:
        """Under ``64-true`` and its like, the tensors that a forward pass creates are in the run's dtype too."""
        return nullcontext() if self.trainer is None else self.trainer.precision_plugin.tensor_init_context()

    def choose_probe(
        self, diagnostic: "Diagnostic", model: nn.Module, given: Any, stored: Mapping[str, Any] | None = None
    ) -> None:
        """Fix the probe: the user's, the one that a checkpoint ``stored``, or a sample of the run's data."""
        options = diagnostic.options
        check_materialised(model, type(diagnostic).__name__)
        with self.guarded(model):
            if stored and "x" in stored:
                probe = Probe(stored["x"], stored["y"], stored["source"])
            elif given is not None:
                probe = as_probe(given, options.probe_size, diagnostic.default_probe_size, options.unpack)
            elif self.data is not None:
                probe = diagnostic.choose_probe(self.data)
            else:
                raise ValueError("With no Trainer there is no data to sample. Pass a probe: (x, y), x, or a dataset.")
            if not (stored and "x" in stored):
                probe = probe.for_model(model).labelled_by(options.target)
            # Ranks whose datasets differ must still read the same points.
            self.probe = Probe(*self.ranks.from_first((probe.x, probe.y, probe.source))).for_model(model)
            self.stored_probe = self._storable_probe()
        if stored and abs(stored["checksum"] - self.stored_probe["checksum"]) > 1e-6 * abs(stored["checksum"]):
            diagnostic.note(
                "The data changed across a resume, so later readings are on another probe than earlier ones."
            )
        diagnostic.context.update(probe_source=self.probe.source, probe_size=len(self.probe.x))

    def _storable_probe(self) -> dict[str, Any]:
        x, y, source = self.probe.x, self.probe.y, self.probe.source
        stored: dict[str, Any] = {"checksum": float(x.flatten()[::97].cpu().double().abs().sum())}
        from_stream = self.data is not None and source in ("train", "val") and self.data.is_stream(source)
        if from_stream or x.numel() + (0 if y is None else y.numel()) <= _LARGEST_STORED_PROBE:
            stored |= to_plain({"x": x, "y": y, "source": source}, "The probe")
        return stored

    def prepare(self, diagnostic: "Diagnostic", model: nn.Module, state: dict[str, Any] | None = None) -> None:
        with self.guarded(model):
            diagnostic.prepare(model, self.probe)
            if state is not None:
                diagnostic.set_state(state)
            _keep_plain(diagnostic.context)

    def read(self, diagnostic: "Diagnostic", model: nn.Module, step: int, epoch: int) -> Reading:
        with self.guarded(model):
            broken = next((name for name, weight in model.named_parameters() if not weight.isfinite().all()), None)
            if broken is not None:
                raise FloatingPointError(f"the weights hold NaN or infinity, first in {broken}. Training has diverged")
            measured = diagnostic.measure(model, self.probe)
            if not isinstance(measured, Mapping) or not all(isinstance(key, str) for key in measured):
                raise ValueError(f"{type(diagnostic).__name__}.measure must return a dict with text keys.")
            _keep_plain(diagnostic.context)
            when = {"step": step, "epoch": epoch}
            return when | to_plain(measured, "The reading", unwrap_scalars=True) | when

    def loss_batch(self, probe: Probe) -> Any:
        if self.data is None or probe.source == "given":
            return probe.x if probe.y is None else (probe.x, probe.y)
        if self._loss_batch is None:
            self._loss_batch = self.data.batch(len(probe.x))
        return self._loss_batch
