"""The two-layer network of Eq. 5, whose training the LFP model predicts in closed form."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lfp_lightning.core.batches import sample, seeded_rows
from lfp_lightning.core.devices import in_float64
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.linear.choice import closed_form_kernel
from lfp_lightning.measure.jacobians.chain import WHOLE_MODEL, LayerChain
from lfp_lightning.measure.tangent.kernel import tangent_kernel
from lfp_lightning.models.base import SupervisedModule, Task
from lfp_lightning.models.neurons import Sampling, draw_neurons
from lfp_lightning.theory.kernel import as_points
from lfp_lightning.theory.products import StoredProduct, largest_eigenvalue
from lfp_lightning.theory.two_layer_kernel import Activation, Biases, Magnitudes, TwoLayerKernel

_ACTIVATIONS = {"relu": torch.relu, "tanh": torch.tanh, "sigmoid": torch.sigmoid}
_CHUNK_ENTRIES = 2**20  # hidden activations held at once
_MAX_GATED_COLUMNS = 32
_SCALE_TOLERANCE = 0.02
_CLOSED_FORM_POINTS = 4096
_EMPIRICAL_POINTS = 256
_ADAM_LR = 1e-3
_LR_KEY = "two_layer_lr"


class TwoLayerNet(SupervisedModule):
    """The two-layer network of Eq. 5, ``f(x) = Σⱼ aⱼ σ(wⱼ·x + ‖wⱼ‖ cⱼ) / √width``.

    The parameters are ``a (width, out_features)``, ``w (width, in_features)`` and ``c (width,)``. Inputs of any shape
    are flattened. Without gradients, any number of them is evaluated in bounded memory.

    Args:
        in_features: The size of one input.
        width: The number of neurons.
        a_scale: The root mean square of the initial a.
        w_scale: The root mean square of the initial ‖w‖.
        bias_range: c starts uniform on ``[−bias_range, bias_range]``, or with this standard deviation if Gaussian. The
            ReLU closed form needs it to reach the largest ‖x‖.
        lr: The learning rate. For SGD, None takes :meth:`stable_lr` on the training set; for Adam it takes 0.001.
        momentum: SGD's momentum.
        activation: ``"relu"``, ``"tanh"`` or ``"sigmoid"``.
        antisymmetric: Start as two equal halves with opposite a, so that the initial output is zero.
        sampling: ``"sobol"`` or ``"independent"`` draws.
        magnitudes: ``"fixed"`` |a| and ‖w‖, or ``"gaussian"`` a and w.
        biases: ``"uniform"`` or ``"gaussian"``.

    The other arguments are those of :class:`~lfp_lightning.models.base.SupervisedModule`.

    Example:
        >>> TwoLayerNet(in_features=1, width=64)(torch.tensor([[0.5]])).item()
        0.0
    """

    def __init__(
        self,
        in_features: int = 1,
        width: int = 8192,
        a_scale: float = 10.0,
        w_scale: float = 10.0,
        bias_range: float = 4.0,
        lr: float | None = None,
        momentum: float = 0.0,
        *,
        activation: Activation = "relu",
        antisymmetric: bool = True,
        sampling: Sampling = "sobol",
        magnitudes: Magnitudes = "fixed",
        biases: Biases = "uniform",
        out_features: int = 1,
        task: Task = "regression",
        optimizer: Literal["sgd", "adam", "adamw"] = "sgd",
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            out_features=out_features,
            task=task,
            optimizer=optimizer,
            lr=lr,
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
        )
        self.save_hyperparameters()
        if in_features < 1 or width < 1:
            raise UsageError(f"in_features and width must be at least 1, but are {in_features} and {width}.")
        if antisymmetric and width % 2:
            raise UsageError(f"Two equal halves need an even width, not {width}. Or pass antisymmetric=False.")
        self.in_features, self.width = in_features, width
        self._law = TwoLayerKernel(
            a_scale, w_scale, bias_range, activation=activation, magnitudes=magnitudes, biases=biases
        )
        self._chosen_lr: float | None = None
        self._parts = 2 if antisymmetric else 1
        a, w, c = draw_neurons(self._law, width // self._parts, in_features, out_features, sampling)
        if antisymmetric:
            a, w, c = torch.cat([a, -a]), torch.cat([w, w]), torch.cat([c, c])
        self.a, self.w, self.c = nn.Parameter(a), nn.Parameter(w), nn.Parameter(c)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1) if x.ndim > 1 else x[:, None]
        if x.shape[1] != self.in_features:
            raise ValueError(f"The network has in_features={self.in_features}, but an input has {x.shape[1]} values.")
        return self._sum_in_chunks(x) / math.sqrt(self.width)

    def _sum_in_chunks(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 1), value=1.0)
        # Through a flat view the gradients come back with the parameters' own strides, which DDP expects.
        a, w = (parameter.flatten().view_as(parameter).T for parameter in (self.a, self.w))
        inner = torch.cat([w, (torch.linalg.vector_norm(w.T, dim=1) * self.c)[None]])
        # A ReLU is its input times a gate with no derivative. Folding the linear parts together first leaves autograd
        # one product with the (n, width) gates in place of several passes over activations.
        gated = self._law.activation == "relu" and len(inner) * self.out_features <= _MAX_GATED_COLUMNS
        outer = (inner[:, None] * a).flatten(0, 1) if gated else a
        views = zip(inner.chunk(self._parts, dim=1), outer.chunk(self._parts, dim=1), strict=True)
        # The halves are summed apart, to cancel exactly at first. BLAS rounds by alignment, so each is a copy.
        parts = [(weights.clone(), readout.clone()) for weights, readout in views]
        outputs = []
        for rows in x.split(max(16, _CHUNK_ENTRIES // self.width)):
            # With the readout on the left, the backward pass reads the hidden values along their rows, which is many
            # times faster.
            first, *others = (readout @ self._hidden(rows, weights, gated).T for weights, readout in parts)
            total = sum(others, first).T
            outputs.append((total.unflatten(1, (len(inner), -1)) * rows[..., None]).sum(1) if gated else total)
        return torch.cat(outputs)

    def _hidden(self, x: Tensor, weights: Tensor, gated: bool) -> Tensor:
        if not gated:
            return _ACTIVATIONS[self._law.activation](x @ weights)
        x, weights = x.detach(), weights.detach()
        return (
            (torch.addcmul(weights[1], x[:, :1], weights[0]) if self.in_features == 1 else x @ weights).sign_().relu_()
        )

    def layer_chain(self, x: Tensor) -> LayerChain:
        """The whole network as one layer, since a large hidden state is never held at once."""
        return LayerChain(x.to(self.w.dtype), [self], [WHOLE_MODEL])

    def lfp_kernel(self, rotation: bool = True) -> TwoLayerKernel:
        """The infinite-width kernel of the distribution that the network was drawn from.

        Raises:
            ValueError: If the network is not Eq. 5, with all of its parameters trained on the squared loss.
        """
        if self.task != "regression":
            raise NotApplicableError(
                "The closed form needs the squared loss, and a classifier trains on cross-entropy."
            )
        if type(self).forward is not TwoLayerNet.forward:
            raise NotApplicableError(
                f"The closed form describes TwoLayerNet's forward, which {type(self).__name__} overrides."
            )
        if frozen := [name for name, parameter in self.named_parameters() if not parameter.requires_grad]:
            raise NotApplicableError(
                f"The closed form needs every parameter to train, and these are frozen: {', '.join(frozen)}."
            )
        return dataclasses.replace(self._law, rotation=rotation)

    def check_initial_weights(self) -> None:
        """Raise NotApplicableError unless the weights are of the sizes that they were drawn with, but for chance."""
        law, chance = self._law, 4 / math.sqrt(self.width / self._parts)
        spread = law.bias_range / (1 if law.biases == "gaussian" else math.sqrt(3))
        scales = {"a": law.a_scale, "w": law.w_scale / math.sqrt(self.in_features), "c": spread}
        for name, scale in scales.items():
            size = float(getattr(self, name).detach().float().square().mean().sqrt())
            tolerance = _SCALE_TOLERANCE + chance * (name == "c" or law.magnitudes == "gaussian")
            if not abs(size - scale) <= tolerance * scale:
                raise NotApplicableError(
                    f"The closed form is for weights as drawn, and {name} is {size / scale:.3g} times that size."
                )

    def stable_lr(self, x: Tensor, batch_size: int | None = None) -> float:
        """``1 / λ_max`` of ``K(x, x) / n``: half the rate at which descent diverges, and stable with any momentum.

        K is the closed form where that describes the network, and the empirical tangent kernel otherwise. λ_max is an
        average over the data, so a large set is sampled. The rate is lower where a mini-batch is so small that its own
        curvature would make it diverge.
        """
        try:
            points = as_points(in_float64(x[seeded_rows(len(x), _CLOSED_FORM_POINTS)]))
            kernel = closed_form_kernel(self, points)
            product, diagonal = kernel.product(points, points), kernel.diagonal(points)
        except NotApplicableError:
            points = x[seeded_rows(len(x), _EMPIRICAL_POINTS)].to(self.w)
            gram = tangent_kernel(self, points, dtype=torch.float64)
            product, diagonal = StoredProduct(gram), gram.diagonal()
        if not diagonal.any():
            raise NotApplicableError("No neuron responds to the training inputs, so no learning rate can be chosen.")
        top = largest_eigenvalue(product, len(diagonal), diagonal.device) / len(diagonal)
        if batch_size is None or batch_size >= len(x):
            return 1 / top
        return min(1 / top, 1.5 / (top + (float(diagonal.max()) - top) / batch_size))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainer = self._attached_trainer()
        # A rate that we chose belongs to one training set, so a later fit chooses again, unless it resumes.
        fresh_fit = trainer is not None and trainer.ckpt_path is None
        if self.lr is None or (fresh_fit and self.lr == self._chosen_lr):
            self.lr = self._chosen_lr = self._rate_for_training_set(trainer) if self.optimizer == "sgd" else _ADAM_LR
        return super().configure_optimizers()

    def _attached_trainer(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    def _rate_for_training_set(self, trainer: Trainer | None) -> float:
        if trainer is None:
            raise UsageError("lr=None needs a Trainer's data. Pass lr, or set model.lr = model.stable_lr(x).")
        # Lightning asks for the optimizer before the data; this is the call behind `estimated_stepping_batches`.
        trainer.fit_loop.setup_data()
        loader = trainer.train_dataloader
        x, _ = sample(loader, _CLOSED_FORM_POINTS)
        data = getattr(trainer, "datamodule", None)
        batch_size = getattr(loader, "batch_size", None) or getattr(data, "batch_size", None)
        return trainer.strategy.broadcast(self.stable_lr(x, batch_size))

    def on_save_checkpoint(self, checkpoint: dict[str, object]) -> None:
        checkpoint[_LR_KEY] = self.lr

    def on_load_checkpoint(self, checkpoint: Mapping[str, float | None]) -> None:
        if self.lr is None:
            self.lr = self._chosen_lr = checkpoint.get(_LR_KEY)
