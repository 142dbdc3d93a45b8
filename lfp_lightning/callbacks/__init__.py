"""Lightning callbacks that watch a run without changing it."""

from lfp_lightning.callbacks.any_loop import Watching, watch
from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.forecast import LearningForecast
from lfp_lightning.callbacks.lfp import LFPPrediction
from lfp_lightning.callbacks.lyapunov import LyapunovExponents
from lfp_lightning.callbacks.pickles import supply_retired_names
from lfp_lightning.callbacks.recommended import ClosingReport, HeldOutSpectrum, diagnostics
from lfp_lightning.callbacks.spectrum import FrequencySpectrum
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.term import Term
from lfp_lightning.watching.probe import Probe

__all__ = [
    "ClosingReport",
    "Diagnostic",
    "FrequencySpectrum",
    "HeldOutSpectrum",
    "LFPPrediction",
    "LearningForecast",
    "LyapunovExponents",
    "NotApplicableError",
    "Probe",
    "Step",
    "Term",
    "UsageError",
    "Watching",
    "diagnostics",
    "watch",
]

supply_retired_names()
