"""The fixed points on which a diagnostic reads the network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lfp_lightning.core.batches import sample
from lfp_lightning.core.unpacking import Unpack, split_batch

Target = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Probe:
    """Inputs ``x`` and targets ``y``, which are None where the data has no labels.

    ``source`` is ``"train"``, ``"val"``, ``"train+val"`` or ``"given"``.
    """

    x: Tensor
    y: Tensor | None = None
    source: str = "given"

    def for_model(self, model: nn.Module) -> "Probe":
        """On the model's device, with the inputs in its precision."""
        x = like_model(self.x, model)
        return replace(self, x=x, y=None if self.y is None else self.y.to(x.device))

    def labelled_by(self, target: Target | None) -> "Probe":
        if target is None:
            return self
        y = torch.as_tensor(target(self.x)).detach().to(self.x.device)
        if y.shape[:1] != self.x.shape[:1]:
            raise ValueError(
                f"target gave shape {tuple(y.shape)} for {len(self.x)} inputs. It must give a row for each."
            )
        return replace(self, y=y)


def like_model(x: Tensor, model: nn.Module) -> Tensor:
    """``x`` on the device of the model's weights, and in their dtype unless it holds integers."""
    weight = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), None)
    if weight is None:
        return x
    return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)


def as_probe(given: Any, size: int | None, default_size: int, unpack: Unpack | None) -> Probe:
    """What a user passed as ``probe``. Tensors are taken whole unless ``size`` says otherwise; a dataset is sampled."""
    if isinstance(given, Probe):
        return given
    if hasattr(given, "__array__"):
        given = (given,)
    if isinstance(given, list | tuple) and len(given) in (1, 2) and hasattr(given[0], "__array__"):
        arrays = [torch.as_tensor(part) for part in given if part is not None]
        if len({len(array) for array in arrays}) > 1:
            raise ValueError(f"probe has {len(arrays[0])} inputs and {len(arrays[1])} targets. Give as many of each.")
        return Probe(*sample(TensorDataset(*arrays), size))
    if isinstance(given, dict):
        return as_probe(split_batch(given, unpack), size, default_size, None)
    if not (hasattr(given, "__getitem__") or hasattr(given, "__iter__")) or isinstance(given, str):
        raise ValueError(f"probe must be (x, y), x alone, a dataset or a loader, not a {type(given).__name__}.")
    return Probe(*sample(given, size or default_size, unpack))
