"""Is the network ordered or chaotic?"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

from torch import Tensor, nn

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure.jacobians.chain import Layer, OffersLayers
from lfp_lightning.measure.jacobians.layers import FoundLayers
from lfp_lightning.measure.jacobians.listed_layers import InnerLayers
from lfp_lightning.measure.jacobians.lyapunov import (
    LyapunovSpectrum,
    Method,
    chain_for,
    check_options,
    choose_method,
    lyapunov_exponents,
    measuring,
    resolve_options,
)
from lfp_lightning.record import LyapunovReading, Reading
from lfp_lightning.watching.options import SharedOptions
from lfp_lightning.watching.probe import Probe
from lfp_lightning.watching.run_data import RunData

_LOGGED_EXPONENTS = 8
_FEWEST_POINTS, _POINTS_TIMES_WEIGHTS, _POINTS_TIMES_VALUES = 4, 1 << 21, 1 << 19


class LyapunovExponents(Diagnostic):
    """λᵢ = (1/L) log σᵢ(J_L ⋯ J₁) over training: how the L layers shrink or stretch a small change of the input.

    Each reading holds ``method``, ``depth``, ``exponents`` and ``standard_error`` of shape ``(k,)``, ``layer_growth``
    of shape ``(depth,)``, ``regime``, ``dead_fraction`` and, if any input dies, the median ``death_layer``, counted
    from 0. :class:`LyapunovSpectrum` defines them. The logged scalars are ``top``, ``top_standard_error``,
    ``dead_fraction`` and ``exponent_2`` to ``exponent_8``; an exponent of −∞ stays in the history and is not logged.

    Args:
        layers: Consecutive modules of the model, or the dotted name of their container, measured from the state that
            reaches the first; or an :class:`Unrolled` recurrent cell. By default those that the model offers, else
            those found in its forward pass, else the whole model as one layer.
        k: How many exponents, from the top; None for all.
        method: ``"finite_depth"``, ``"qr"``, or ``"auto"``, which takes QR from 100 layers on.
        **options: The arguments of :class:`Diagnostic`.

    Example:
        >>> import torch
        >>> from lfp_lightning.models import DeepNarrowNet
        >>> LyapunovExponents().read(DeepNarrowNet(3, gain=0.3), torch.ones(4, 3))["regime"]
        'ordered'
    """

    kind = "lyapunov"
    default_name = "lyapunov"
    default_probe_size = 32
    stands_down_on_errors = True

    def __init__(
        self,
        layers: str | Iterable[Layer] | OffersLayers | None = None,
        *,
        k: int | None = 1,
        method: Method = "auto",
        **options: Unpack[SharedOptions],
    ) -> None:
        super().__init__(**options)
        check_options(k, method)
        named_or_offered = layers is None or isinstance(layers, str) or hasattr(layers, "layer_chain")
        self.layers: Any = layers if named_or_offered else _as_list(layers)
        self.k, self.method = k, method

    def choose_probe(self, data: RunData) -> Probe:
        """32 points, or for a large network or input, where each costs tens of passes, as few as 2."""
        share = 2 if self.options.budget else 1
        size = min(self.default_probe_size, max(_FEWEST_POINTS, _POINTS_TIMES_WEIGHTS // max(1, data.weights)) // share)
        shared = data.leading.get((data.source(self.options.split, self.default_split), None))
        if shared is not None and self.options.probe_size is None and self._member.may_share:
            return shared.part(min(size, max(2, _POINTS_TIMES_VALUES // max(1, shared.x[:1].numel()))))
        return data.sample(self.options.split, self.default_split, self.options.probe_size, size)

    def prepare(self, model: nn.Module, probe: Probe) -> None:
        network = self._network(model)
        few = probe.x[: min(_FEWEST_POINTS, self._caller(model).rows_at_once(probe.x))]
        with measuring(network, probe.x):
            chain = chain_for(network, few)
        for note in resolve_options(chain, self.k, self.method)[2]:
            if self.layers is not None:
                self.note(note)
            elif note not in self.context.setdefault("notes", []):  # How layers were found is no cause for a warning.
                self.context["notes"].append(note)
        self.context["layer_names"] = list(chain.names)
        if network is model and callable(theory := getattr(model, "lyapunov_theory", None)):
            self.context.update(theory())

    def measure(self, model: nn.Module, probe: Probe) -> LyapunovReading:
        def measure_rows(rows: Tensor, offset: int) -> dict[str, Tensor]:
            part = lyapunov_exponents(self._network(model), rows, k=self.k, method=self.method, offset=offset)
            return {"exponents": part.per_input, "growth": part.per_input_growth, "converged": part.converged}

        rows = self._caller(model).map_chunks(measure_rows, probe.x)
        method = choose_method(self.method, depth=rows["growth"].shape[1])
        spectrum = LyapunovSpectrum(method, rows["exponents"], rows["growth"], rows["converged"])
        if not spectrum.converged.all():
            self.note("The finite-depth iteration did not converge for some inputs, whose exponents are lower bounds.")
        reading: LyapunovReading = {
            "method": method,
            "depth": spectrum.depth,
            "exponents": spectrum.exponents,
            "standard_error": spectrum.standard_error,
            "layer_growth": spectrum.layer_growth,
            "dead_fraction": spectrum.dead_fraction,
            "regime": spectrum.regime,
        }
        if spectrum.dead.any():
            reading["death_layer"] = int(spectrum.death_layer[spectrum.dead].median())
        return reading

    def scalars(self, reading: Reading) -> dict[str, float]:
        top, *others = reading["exponents"][:_LOGGED_EXPONENTS].tolist()
        scalars = {"top": top, "dead_fraction": reading["dead_fraction"]}
        if reading["regime"] != "dead":
            scalars["top_standard_error"] = reading["standard_error"][0].item()
        return scalars | {f"exponent_{index}": value for index, value in enumerate(others, start=2)}

    def _network(self, model: nn.Module) -> Any:
        bind = partial(self.bind, model)
        if self.layers is None:
            offered = hasattr(model, "layer_chain") and self.options.forward is None
            return model if offered else FoundLayers(bind, model)
        if isinstance(self.layers, str):
            try:
                return InnerLayers(_as_list(model.get_submodule(self.layers)), bind, model)
            except AttributeError as error:
                raise UsageError(f"layers={self.layers!r} names no submodule of the model: {error}") from error
        return InnerLayers(self.layers, bind, model) if isinstance(self.layers, list) else self.layers


def _as_list(layers: Any) -> list[Layer]:
    if not isinstance(layers, Iterable):
        raise UsageError(f"layers must be a sequence of modules, not one {type(layers).__name__}. Put it in a list.")
    return list(layers)
