"""What will the network learn, and when? Does it follow the linear theory, or has it left it?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_info
from torch import Tensor, nn

from lfp_lightning.callbacks.comparison import by_frequency, declared_frequencies
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.prediction.closed_form import ClosedForm, TrainedClosedForm
from lfp_lightning.callbacks.prediction.drift import KernelDrift
from lfp_lightning.callbacks.prediction.gap import Gap
from lfp_lightning.callbacks.prediction.objective import Loss, Objective
from lfp_lightning.callbacks.prediction.planning import check_optimisation, name_of, plan_twin
from lfp_lightning.callbacks.prediction.precision import in_other_precision
from lfp_lightning.callbacks.prediction.twin import TrainedTwin, Twin
from lfp_lightning.core.calling import ROWS_PER_CALL, call_model
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.unpacking import split_batch
from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.term import Term, term_from_shapes
from lfp_lightning.record import LFPReading, Reading, State
from lfp_lightning.watching.options import SharedOptions
from lfp_lightning.watching.probe import Probe
from lfp_lightning.watching.run_data import RunData

_LARGE_NETWORK, _FEWEST_POINTS = 1 << 18, 32


class LFPPrediction(Diagnostic):
    """Runs the linear theory beside the network, and logs gap = ‖network − prediction‖ / ‖target − its mean‖.

    The norms are over the probe, on class probabilities for a classifier. Where there is no target, the gap is relative
    to the prediction. The probe is held-out data where there is any, because any two interpolants agree on the
    training points. The prediction is never fitted to the network.

    Each reading holds ``method``, ``gap``, ``frequency_gap`` at ``frequencies``, and ``kernel_drift``, which is
    ‖K − K₀‖ / ‖K₀‖ for the tangent kernel on 16 probe points. ``context["reason"]`` says why the method was chosen.

    Args:
        method: ``"lfp"`` is the closed-form kernel, for a TwoLayerNet under SGD on the squared loss. ``"linearized"``
            is a twin of any network, linearised at its initial weights.
            ``"auto"`` takes the closed form wherever it holds.
        rotation: Whether the closed form includes the rotation of the weights, which the paper's Eq. 8 drops.
        network: The submodule to linearise, or its name. By default whatever ``training_step`` calls.
        loss: ``(output, y) -> loss``, in place of running ``training_step`` on the twin.
        **options: The arguments of :class:`Diagnostic`.
    """

    kind = "lfp"
    default_name = "lfp"
    default_probe_size = 1024
    default_split = "val"
    stands_down_on_errors = True
    _working = ("_prediction", "_drift", "_model", "_gap")  # They hold the model, and `saved_state` can rebuild them.
    _prediction: Any = None
    _drift: KernelDrift | None = None
    _model: nn.Module | None = None
    _gap: tuple[Probe, Gap] | None = None

    def __init__(
        self,
        *,
        method: Literal["auto", "lfp", "linearized"] = "auto",
        rotation: bool = True,
        network: nn.Module | str | None = None,
        loss: Loss | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        super().__init__(**options)
        if method not in ("auto", "lfp", "linearized"):
            raise UsageError(f"method must be 'auto', 'lfp' or 'linearized', not {method!r}.")
        self.method, self.rotation, self.network, self._loss = method, rotation, network, loss
        self._unpack_for_the_loss()

    def __getstate__(self) -> State:
        state = super().__getstate__()
        state["options"]["unpack"] = None if self.options.unpack is split_batch else self.options.unpack
        return state

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._unpack_for_the_loss()

    def _unpack_for_the_loss(self) -> None:
        if self._loss is not None and self.options.unpack is None:  # That loss takes (x, y), and so must the readings.
            self.options = replace(self.options, unpack=split_batch)

    def predict(self, x: Tensor, model: nn.Module | None = None) -> Tensor:
        """The output that the theory predicts now.

        Args:
            x: Inputs for the model's ``forward``, or for ``forward=``.
            model: Supplies the architecture where this object did not follow the training itself: after ``ddp_spawn``
                or ``ddp_fork``, or after ``load_state_dict``.

        Returns:
            A tensor shaped like the network's output.
        """
        model = model or self._model
        with torch.inference_mode(False), torch.no_grad(), borrowed_randomness():
            prediction = self._prediction if self.trainer is not None else self._rebuilt(model)
            assert model is not None
            if isinstance(prediction, ClosedForm):
                return prediction.predict(x).to(x.device)
            with prediction.standing_in(model) as call, untouched(model):
                parts = [call(call_model, model, rows, self.options.forward) for rows in x.split(ROWS_PER_CALL)]
            return torch.cat(parts).to(x.device)

    def _rebuilt(self, model: nn.Module | None) -> ClosedForm | Twin:
        if (saved := self.saved_state) is None:
            if self.failures:
                raise NotApplicableError(f"There is no prediction, because of {self.failures[0]['error']}")
            raise UsageError("There is no prediction before training. Add this callback to a Trainer and call fit().")
        if model is None:
            raise UsageError("The prediction was trained in another process. Pass the network too: predict(x, model).")
        if saved["method"] == "lfp":
            return ClosedForm.from_state(saved["prediction"], model, self.rotation)
        return Twin.from_state(saved["prediction"], model)

    def read(self, model: nn.Module, probe: object = None) -> Reading:
        """Compare ``model`` with the prediction as training left it, on ``probe`` or the constructor's."""
        if self.trainer is not None or (saved := self.saved_state) is None:
            return super().read(model, probe)
        self._prediction, self._drift = (
            self._rebuilt(model),
            KernelDrift(**saved["initial"]) if saved["initial"] else None,
        )
        try:
            return super().read(model, probe)
        finally:
            self.release()

    def release(self) -> None:
        self._prediction = self._drift = self._gap = None

    def choose_probe(self, data: RunData) -> Probe:
        """1,024 points. For a large network they are held to a sixteenth of an epoch, since the twin is read too."""
        size = self.default_probe_size
        if data.weights > _LARGE_NETWORK and data.has("train") and not data.is_stream("train"):
            size = min(size, max(_FEWEST_POINTS, (data.count("train") or 0) // 16))
        return data.sample(self.options.split, self.default_split, self.options.probe_size, size)

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        if self.trainer is not None and self.run_data is not None:
            self._prediction, self._model = self._choose(self.trainer, self.run_data, probe), model
            self.steps_draw_random_numbers = self.sees_skipped_steps = isinstance(self._prediction, Twin)
        elif self._prediction is not None:
            return
        else:
            self.note("No training has been followed, so this is the reading at step 0: the prediction is the network.")
        self._drift = KernelDrift.at_start(self, model, probe)

    def _choose(self, trainer: pl.Trainer, data: RunData, probe: Probe) -> TrainedClosedForm | TrainedTwin:
        network = None if self.network is None else name_of(self.network, trainer.lightning_module)
        check_optimisation(trainer)
        objective, saved = Objective(self.options, self._loss), self.saved_state
        method = saved["method"] if saved else self.method
        prediction: TrainedClosedForm | TrainedTwin | None = None
        reason = self.context.get("reason", "method='linearized' was asked for.")
        if method != "linearized":
            prediction, reason = self._closed_form(trainer, data, objective, probe)
        if prediction is None and method == "lfp":
            if saved:
                raise NotApplicableError(f"{reason} Give the callback a new name= to start a new prediction.")
            raise UsageError(f"LFPPrediction cannot use the closed form. {reason} Use method='linearized'.")
        prediction = prediction or TrainedTwin(
            trainer, objective, plan_twin(trainer, objective, data.first_batch, network)
        )
        self.context.update(method=prediction.method, reason=reason, optimizer=type(trainer.optimizers[0]).__name__)
        chosen = "the closed-form LFP kernel" if prediction.method == "lfp" else "a linearised twin"
        # Only the bar itself can print without tearing itself.
        bar = trainer.progress_bar_callback
        (bar.print if bar else rank_zero_info)(f"{self.name}: predicting with {chosen}. {reason}")
        return prediction

    def _closed_form(
        self, trainer: pl.Trainer, data: RunData, objective: Objective, probe: Probe
    ) -> tuple[TrainedClosedForm | None, str]:
        resumed, insist = self.saved_state and self.saved_state["prediction"], self.method == "lfp"
        try:
            closed_form = TrainedClosedForm(
                trainer, data, objective, probe, rotation=self.rotation, insist=insist, resumed=resumed
            )
            reason = "The model has a closed-form kernel, and trains by SGD on the squared loss."
        except NotApplicableError as error:
            closed_form, reason = None, str(error)
        mine = torch.tensor([0 if closed_form is None else closed_form.fingerprint])
        if len(self.map_rows(lambda *_: mine, torch.zeros(trainer.world_size)).unique()) > 1:
            return None, "The closed form needs every rank to draw its batches from the same training set."
        return closed_form, reason

    def before_batch(self, model: nn.Module, batch: object, batch_idx: int) -> None:
        self._prediction.before_batch(batch, batch_idx)

    def step_tensors(self) -> Sequence[Tensor]:
        return self._prediction.step_tensors()

    def before_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._prediction.before_step(optimizer)

    def after_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._prediction.after_step()

    def measure(self, model: nn.Module, probe: Probe) -> LFPReading:
        prediction = self._prediction
        if isinstance(prediction, TrainedClosedForm | TrainedTwin):
            prediction.check()
        term = predicted = self._compared(model, probe)
        if self._gap is None or self._gap[0] is not probe:
            self._gap = probe, Gap(term, declared_frequencies(self))
            self.context.update(self._gap[1].context)
        if isinstance(prediction, ClosedForm):
            outputs = self.map_rows(
                lambda rows, _: prediction.predict(rows), probe.x if term.inputs is None else term.inputs
            )
            predicted = replace(term, prediction=outputs.view_as(term.prediction))
        elif prediction is not None:
            with prediction.standing_in(model) as call, self.evaluating(model):
                predicted = call(self._compared, model, probe)
        gap, network = self._gap[1], term.values()[0]
        reading: LFPReading = {"method": "linearized" if prediction is None else prediction.method}
        if self._drift is not None:
            reading["kernel_drift"] = self._drift.measure(self, model, prediction)
        if self.trainer is not None and (other := in_other_precision(self.trainer)) is not None:
            with other:
                reading["rounding_floor"] = gap.size(self._compared(model, probe).values()[0], network)
        if not predicted.prediction.isfinite().all():
            self.note("The prediction diverged: the learning rate is unstable for the kernel at initialisation.")
            return reading | {"gap": math.nan}
        return reading | gap.between(network, predicted.values()[0])

    def _compared(self, model: nn.Module, probe: Probe) -> Term:
        """The loss's main term if that sets the network beside a target, and otherwise its output beside none."""
        observation, prediction = probe.observation, self._prediction
        by_modules = not isinstance(prediction, Twin) or bool(prediction.linearisation.networks)
        callable_ = observation is None or observation.call is not None
        # A model that samples even in eval mode, as a VAE does, must draw the same noise as its prediction.
        with borrowed_randomness(0, probe.x.device), self.evaluating(model):
            if by_modules and (probe.y is not None or not callable_) and (terms := self.terms(model, probe)):
                return terms[0]
            output = self.outputs(model, probe.x, flatten=False)
        main = observation and observation.main
        if probe.y is not None and main and main.prediction.shape[1:].numel() == output.shape[1:].numel():
            return replace(term_from_shapes("loss", output, probe.y, main.link), inputs=probe.x)
        return replace(term_from_shapes("output", output, torch.zeros_like(output), None), inputs=probe.x)

    def scalars(self, reading: Reading) -> dict[str, float]:
        if "frequency_gap" not in reading:
            return super().scalars(reading)
        return super().scalars(reading) | by_frequency("gap", self.context["labels"], reading["frequency_gap"])

    def get_state(self) -> State:
        initial = {} if self._drift is None else self._drift.state()
        return {"method": self._prediction.method, "prediction": self._prediction.state(), "initial": initial}

    def set_state(self, state: State) -> None:
        self._prediction.load(state["prediction"])
        self._drift = KernelDrift(**state["initial"]) if state["initial"] else None
