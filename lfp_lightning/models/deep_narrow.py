"""The deep, narrow network whose layers act as a random dynamical system."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure.jacobians.chain import LayerChain
from lfp_lightning.models.base import SupervisedModule
from lfp_lightning.theory.lyapunov_laws import gaussian_exponents, relu_exponent, stability_threshold
from lfp_lightning.theory.mean_field import mean_field_exponent
from lfp_lightning.theory.nonlinearities import ActivationName, activation_module


class DeepNarrowNet(SupervisedModule):
    """A deep network of equal hidden layers, hₗ = σ(Wₗ hₗ₋₁ + bₗ) for l = 1 … depth.

    They lie between an input layer of the same form and a linear readout. Every weight starts as N(0, gain²/fan-in) and
    every bias as N(0, bias_std²).

    Args:
        in_features: The number of inputs. Images are flattened.
        width: The units in each layer.
        depth: The number of square hidden layers, which are the ones whose Lyapunov exponents are measured.
        gain: The scale of the weights. With tanh, a low gain is ordered and a high one chaotic.
        bias_std: The scale of the biases.
        activation: σ.
        **kwargs: The outputs, task and optimizer, as in :class:`SupervisedModule`.

    Example:
        >>> DeepNarrowNet(3, width=4, depth=50)(torch.zeros(5, 3)).shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        in_features: int = 1,
        width: int = 16,
        depth: int = 20,
        gain: float = 1.0,
        bias_std: float = 0.0,
        activation: ActivationName = "tanh",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        if min(in_features, width, depth) < 1:
            raise UsageError(f"in_features, width and depth must be at least 1, not {in_features}, {width}, {depth}.")
        if not 0 < gain < math.inf or not 0 <= bias_std < math.inf:
            raise UsageError(f"gain must be positive and bias_std not negative, and they are {gain} and {bias_std}.")
        self.width, self.gain, self.bias_std, self.activation = width, gain, bias_std, activation
        self.input = self._layer(in_features)
        self.hidden = nn.Sequential(*(self._layer(width) for _ in range(depth)))
        self.readout = self._linear(width, self.out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.readout(self.hidden(self._first_state(x)))

    def layer_chain(self, x: Tensor) -> LayerChain:
        """The square hidden layers, and the state in which ``x`` reaches them."""
        start = self._first_state(x.to(self.readout.weight.dtype))
        return LayerChain(start, list(self.hidden), [f"hidden.{index}" for index in range(len(self.hidden))])

    def lyapunov_theory(self) -> dict[str, float | Tensor]:
        """What theory expects of the hidden layers at initialisation, on average over weights and at great depth.

        Returns:
            ``gain`` and ``mean_field_exponent``; ``stability_threshold``, the gain below which the origin attracts,
            where it is a fixed point; and ``exact_exponents``, from the top, where a finite-width law holds.
        """
        theory: dict[str, float | Tensor] = {
            "gain": float(self.gain),
            "mean_field_exponent": mean_field_exponent(self.gain, self.bias_std, activation=self.activation),
        }
        if self.activation == "relu":
            theory["exact_exponents"] = torch.tensor([relu_exponent(self.width, self.gain)], dtype=torch.float64)
        elif self.activation != "sigmoid":
            if self.bias_std == 0:
                theory["stability_threshold"] = stability_threshold(self.width)
            if self.activation == "linear" or self.gain < theory.get("stability_threshold", 0.0):
                theory["exact_exponents"] = gaussian_exponents(self.width, self.gain)
        return theory

    def _first_state(self, x: Tensor) -> Tensor:
        return self.input(x.flatten(1))

    def _layer(self, fan_in: int) -> nn.Sequential:
        return nn.Sequential(self._linear(fan_in, self.width), activation_module(self.activation))

    def _linear(self, fan_in: int, fan_out: int) -> nn.Linear:
        linear = nn.Linear(fan_in, fan_out)
        nn.init.normal_(linear.weight, std=self.gain / math.sqrt(fan_in))
        nn.init.normal_(linear.bias, std=self.bias_std)
        return linear
