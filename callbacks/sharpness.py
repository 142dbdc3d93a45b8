"""A plugin that needs the loss and its gradients."""

from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn

from lfp_lightning.callbacks import Diagnostic, Probe
from lfp_lightning.measure import differentiable


class Sharpness(Diagnostic):
    """The top eigenvalue of the loss's Hessian. Gradient descent is stable while it stays under 2 / learning rate."""

    def measure(self, model: nn.Module, probe: Probe) -> dict[str, Any]:
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.enable_grad(), differentiable(model):
            loss = self.loss(model, probe)
            parts = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
            gradient = torch.cat([part.flatten() for part in parts])

        def hessian_times(vector: np.ndarray) -> np.ndarray:
            direction = torch.from_numpy(vector.ravel()).to(gradient)
            parts = torch.autograd.grad(gradient, weights, direction, retain_graph=True, materialize_grads=True)
            return torch.cat([part.flatten() for part in parts]).cpu().double().numpy()

        size = len(gradient)
        hessian = LinearOperator((size, size), hessian_times, dtype=np.float64)
        start = np.random.default_rng(0).standard_normal(size)
        (top,) = eigsh(hessian, k=1, which="LA", v0=start, ncv=min(size, 12), tol=1e-4, return_eigenvectors=False)
        return {"top_eigenvalue": top, "loss": loss}
