"""What will the network learn, and when? Does it follow the linear theory, or has it left it?"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_info
from torch import Tensor, nn

from lfp_lightning.callbacks.comparison import by_frequency, readout_for
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.engine.run_data import RunData
from lfp_lightning.callbacks.prediction.closed_form import ClosedForm, KernelFunction
from lfp_lightning.callbacks.prediction.gap import Gap
from lfp_lightning.callbacks.prediction.objective import Loss, Objective
from lfp_lightning.callbacks.prediction.twin import LinearisedCopy, Twin
from lfp_lightning.callbacks.prediction.twin_check import check_optimisation, name_of, networks_to_linearise
from lfp_lightning.callbacks.probe import Probe, like_model
from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.core.untouched import untouched
from lfp_lightning.measure.tangent.kernel import tangent_kernel
from lfp_lightning.record import Reading

_DRIFT_POINTS = 16
# Each output costs a backward pass for each point, so a large network is judged on fewer: outputs × weights ≤ budget.
_DRIFT_OUTPUTS, _DRIFT_BUDGET = 10, 1 << 23

Prediction = KernelFunction | LinearisedCopy


class LFPPrediction(Diagnostic):
    """Runs the linear theory beside the network, and logs gap = ‖network − prediction‖ / ‖target − its mean‖.

    The norms are over the probe, on class probabilities for a classifier. Where there is no target, the gap is relative
    to the prediction. The probe is held-out data where there is any, because any two interpolants agree on the
    training points. The prediction is never fitted to the network.

    Each reading holds ``method``, ``gap``, ``frequency_gap`` at ``frequencies``, and ``kernel_drift``, which is
    ‖K − K₀‖ / ‖K₀‖ for the tangent kernel on 16 probe points. ``context["reason"]`` says why the method was chosen.

    Args:
        method: ``"lfp"`` is the closed-form kernel, for a TwoLayerNet under SGD on the squared loss. ``"linearized"``
            is a twin of any network, linearised at its initial weights, which roughly triples the training time.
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

    def __init__(
        self,
        *,
        method: Literal["auto", "lfp", "linearized"] = "auto",
        rotation: bool = True,
        network: nn.Module | str | None = None,
        loss: Loss | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if method not in ("auto", "lfp", "linearized"):
            raise ValueError(f"method must be 'auto', 'lfp' or 'linearized', not {method!r}.")
        self.method, self.rotation, self.network, self._loss = method, rotation, network, loss
        self._prediction: Any = None
        self._initial: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A linearised module cannot be pickled, and `saved_state` can rebuild it.
        return vars(self) | {"_prediction": None}

    def predict(self, x: Tensor, model: nn.Module | None = None) -> Tensor:
        """The output that the theory predicts for ``x`` now, shaped like the network's.

        ``model`` supplies the architecture where this object did not follow the training itself: after ``ddp_spawn``
        or ``ddp_fork``, or after ``load_state_dict``.
        """
        with torch.inference_mode(False), torch.no_grad(), borrowed_randomness():
            prediction = self._prediction or self._rebuilt(model)
            with untouched(prediction.module):
                return prediction.predict(x).to(x.device)

    def _rebuilt(self, model: nn.Module | None) -> Prediction:
        saved = self.saved_state
        if saved is None:
            raise ValueError("There is no prediction before training. Add this callback to a Trainer and call fit().")
        if model is None:
            raise ValueError("The prediction was trained in another process. Pass the network too: predict(x, model).")
        state = saved["prediction"]
        prediction: Prediction = (
            KernelFunction(model, self.rotation, state["x"], self.call)
            if saved["method"] == "lfp"
            else LinearisedCopy(model, state["networks"], self.call)
        )
        prediction.load(state)
        return prediction

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        before = self.saved_state
        super().load_state_dict(state_dict)
        if self.trainer is None and self.saved_state is not before:
            self._prediction = None

    def read(self, model: nn.Module, probe: Any = None) -> Reading:
        """Compare ``model`` with the prediction as training left it."""
        if self._prediction is None and self.saved_state is not None:
            with torch.no_grad():
                self._prediction = self._rebuilt(model)
            self._initial = self.saved_state["initial"]
        return super().read(model, probe)

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        self._gap = Gap(self, probe, readout_for(self, model, probe))
        self.context.update(self._gap.context)
        if self.trainer is not None and self.run_data is not None:
            self._prediction = self._choose(self.trainer, self.run_data, probe)
            self.steps_draw_random_numbers = isinstance(self._prediction, Twin)
        elif self._prediction is not None:
            return
        else:
            self.note("No training has been followed, so this is the reading at step 0: the prediction is the network.")
        x = probe.x[seeded_rows(len(probe.x), _DRIFT_POINTS)]
        self._initial = {"x": x, "kernel": self._tangent_kernel(model, x)}

    def _choose(self, trainer: pl.Trainer, data: RunData, probe: Probe) -> ClosedForm | Twin:
        check_optimisation(trainer)
        objective, resumed = Objective(self, self._loss), bool(self.history)
        method = self.history[0]["method"] if resumed else self.method
        reason = self.context.get("reason", "method='linearized' was asked for.")
        if method != "linearized":
            closed_form, reason = self._closed_form(trainer, data, objective, probe)
            if closed_form is not None:
                self._announce("lfp", reason)
                return closed_form
            if method == "lfp":
                remedy = "Give the callback a new name= to start again" if resumed else "Use method='linearized'"
                raise ValueError(f"LFPPrediction cannot use the closed form. {reason} {remedy}.")
        network = None if self.network is None else name_of(self.network, trainer.lightning_module)
        twin = Twin(trainer, objective, networks_to_linearise(trainer, objective, data.first_batch, network))
        self._announce("linearized", reason)
        return twin

    def _closed_form(
        self, trainer: pl.Trainer, data: RunData, objective: Objective, probe: Probe
    ) -> tuple[ClosedForm | None, str]:
        try:
            closed_form = ClosedForm(trainer, data, objective, probe, self.rotation)
            reason = "The model has a closed-form kernel, and trains by SGD on the squared loss."
        except ValueError as error:
            closed_form, reason = None, str(error)
        mine = torch.tensor([0 if closed_form is None else closed_form.fingerprint])
        if len(self.map_rows(lambda *_: mine, torch.zeros(trainer.world_size)).unique()) > 1:
            return None, "The closed form needs every rank to draw its batches from the same training set."
        return closed_form, reason

    def _announce(self, method: str, reason: str) -> None:
        self.context.update(method=method, reason=reason)
        chosen = "the closed-form LFP kernel" if method == "lfp" else "a linearised twin"
        bar = self.trainer and self.trainer.progress_bar_callback
        # Only the bar itself can print without tearing itself.
        (bar.print if bar else rank_zero_info)(f"{self.name}: predicting with {chosen}. {reason}")

    def before_batch(self, model: nn.Module, batch: Any, batch_idx: int) -> None:
        self._prediction.before_batch(batch, batch_idx)

    def step_tensors(self) -> Sequence[Tensor]:
        return self._prediction.step_tensors()

    def after_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._prediction.after_step(optimizer)

    def measure(self, model: nn.Module, probe: Probe) -> dict[str, Any]:
        # A model that samples even in eval mode, as a VAE does, must draw the same noise as its prediction.
        with borrowed_randomness(0, probe.x.device):
            network = predicted = self.outputs(model, probe.x, flatten=False)
        if self._prediction is not None:
            with self.evaluating(self._prediction.module), borrowed_randomness(0, probe.x.device):
                predicted = self.map_rows(lambda rows, _: self._prediction.predict(rows), probe.x)
        initial = self._initial["kernel"]
        drift = float((self._tangent_kernel(model, self._initial["x"]) - initial).norm() / initial.norm())
        reading = {"method": self._method(), "kernel_drift": drift}
        if not predicted.isfinite().all():
            self.note("The prediction diverged: the learning rate is unstable for the kernel at initialisation.")
            return reading | {"gap": math.nan}
        return reading | self._gap.between(network, predicted)

    def _method(self) -> str:
        return "lfp" if isinstance(self._prediction, KernelFunction) else "linearized"

    def _tangent_kernel(self, model: nn.Module, x: Tensor) -> Tensor:
        weights = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        count = min(_DRIFT_OUTPUTS, max(1, _DRIFT_BUDGET // max(1, weights)))

        def some_outputs(module: nn.Module, rows: Tensor) -> Tensor:
            output = self.call(module, rows).reshape(len(rows), -1)
            return output[:, :: math.ceil(output.shape[1] / count)]

        x = like_model(x, model)
        with borrowed_randomness(0, x.device):
            return tangent_kernel(model, x, forward=some_outputs).cpu().double()

    def scalars(self, reading: Reading) -> dict[str, float]:
        if "frequency_gap" not in reading:
            return super().scalars(reading)
        return super().scalars(reading) | by_frequency("gap", self.context["labels"], reading["frequency_gap"])

    def get_state(self) -> dict[str, Any]:
        return {"method": self._method(), "prediction": self._prediction.state(), "initial": self._initial}

    def set_state(self, state: dict[str, Any]) -> None:
        self._prediction.load(state["prediction"])
        self._initial = state["initial"] | {"kernel": state["initial"]["kernel"].cpu()}
