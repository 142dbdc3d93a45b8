"""The fixed points on which a diagnostic reads the network."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.calling import like_model
from lfp_lightning.core.errors import UsageError
from lfp_lightning.observing.observation import Observation

Target = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Probe:
    """The points that a diagnostic reads.

    Attributes:
        x: The network's inputs, (n, ...), as the training step passes them.
        y: Their targets, or None where there are none.
        source: ``"train"``, ``"val"``, ``"train+val"`` or ``"given"``.
        observation: The batches behind them and what the step made of those. None where the user paired x and y.
    """

    x: Tensor
    y: Tensor | None = None
    source: str = "given"
    observation: Observation | None = field(default=None, kw_only=True, repr=False, compare=False)

    def for_model(self, model: nn.Module) -> "Probe":
        """The probe on the model's device, with the inputs in its precision."""
        x = like_model(self.x, model)
        return replace(self, x=x, y=None if self.y is None else self.y.to(x.device))

    def part(self, size: int) -> "Probe":
        """At most ``size`` of the points, for a diagnostic that needs only inputs. A graph's nodes stay together."""
        if self.observation is not None and (self.observation.call is None or self.observation.call.whole_only):
            return self
        rows = seeded_rows(len(self.x), size)
        return replace(self, x=self.x[rows], y=None if self.y is None else self.y[rows])

    def labelled_by(self, target: Target | None) -> "Probe":
        """The probe with ``target(x)`` as its targets, if there is such a function."""
        if target is None:
            return self
        y = torch.as_tensor(target(self.x)).detach().to(self.x.device)
        if y.shape[:1] != self.x.shape[:1]:
            raise UsageError(
                f"target gave shape {tuple(y.shape)} for {len(self.x)} inputs. It must give a row for each."
            )
        return replace(self, y=y)
