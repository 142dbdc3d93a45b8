"""How a diagnostic is pickled, and how the pickles of earlier releases are opened.

A pickle of version 3 holds the arguments, the record and the progress, and names only public classes. Those of
versions 1 and 2 hold every working object, and so name internal classes that have since moved or gone.
"""

import sys
from importlib import import_module
from types import ModuleType

from lfp_lightning.core.errors import UsageError
from lfp_lightning.record import State

VERSION_KEY, VERSION = "lfp_lightning_pickle", 3

# The modules that those pickles may name and that are gone, by package.
_GONE = {
    "callbacks": "probe spectra.terms forecasting.future_rates prediction.twin_check",
    "callbacks.engine": "budget caller engine handoff options ranks reader schedule",
    "measure": "basis fourier gaussian_filter lattice layers chain lyapunov nufft projection readout recurrent rings "
    "spectrum walsh",
    "measure.forecasting": "curves forecaster tracker",
    "report": "finding",
}
# The classes that are gone from modules that remain.
_RETIRED = {"callbacks.forecast": "_WithMeasurements"}
# Attributes in which those releases kept the engine, and their built-ins kept what a run works with.
_ENGINE = {"_engine", "_record", "_reader", "_watch", "_handoff", "_progress", "_stage", "_named"}
_WORKING = {"_display", "_filter", "_initial", "_readout", "_spectrum", "_starts", "_terms", "_like", "_errors"}
_WORKING |= {"_peaks", "_scenes", "_forecasts", "_first_step", "_rates", "_start", "_tracker", "_coverage"}
_WORKING |= {"_look_seconds", "_kernel_seconds", "_prediction", "_drift", "_model", "_gap"}


class _Retired:
    """Stands in for an object of an internal class, and keeps its attributes."""

    def __new__(cls, *fields: object) -> "_Retired":
        return super().__new__(cls)

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def _class_named(name: str) -> type:
    """The public class of that name, wherever it now lives, or else a stand-in."""
    if name.startswith("__"):
        raise AttributeError(name)
    packages = (import_module(f"lfp_lightning.{package}") for package in ("callbacks", "measure", "report"))
    return next((getattr(package, name) for package in packages if name in package.__all__), _Retired)


def supply_retired_names() -> None:
    """Let ``pickle`` find what the earlier releases name. It imports this package first, for the diagnostic's class."""
    for package, names in _GONE.items():
        for name in (f"lfp_lightning.{package}.{module}" for module in names.split()):
            sys.modules.setdefault(name, ModuleType(name)).__getattr__ = _class_named  # type: ignore[method-assign]
    for module, names in _RETIRED.items():
        vars(import_module(f"lfp_lightning.{module}")).update(dict.fromkeys(names.split(), _Retired))


def upgraded(state: State, *, is_built_in: bool) -> State:
    """The state of a pickled diagnostic of any version, as that of the present one."""
    if state.get(VERSION_KEY, 0) > VERSION:
        raise UsageError(f"This diagnostic was pickled in version {state[VERSION_KEY]}. Upgrade lfp-lightning.")
    if VERSION_KEY in state:
        return state
    engine = vars(state["_engine"]) if "_engine" in state else state
    options = vars(state["options"])
    schedule = vars(state.get("_forecasts") or options["schedule"])
    arguments = options | {
        "every_n_epochs": schedule["_every_n_epochs"],
        "every_n_steps": schedule["_every_n_steps"],
        "schedule": "log" if schedule["_logarithmic"] else schedule["_listed"] or None,
        "budget": options["budget"].share if "budget" in options else None,
    }
    dropped = ({"_engine"} if "_engine" in state else _ENGINE) | (_WORKING if is_built_in else set())
    own = {name: value for name, value in state.items() if name not in dropped}
    kept = engine["_record"], engine["_progress"], engine["_named"], None
    return own | {VERSION_KEY: VERSION, "options": arguments, "_keeper": kept}
