"""Lightning callbacks that watch a run without changing it."""

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.forecast import LearningForecast
from lfp_lightning.callbacks.lfp import LFPPrediction
from lfp_lightning.callbacks.lyapunov import LyapunovExponents
from lfp_lightning.callbacks.probe import Probe
from lfp_lightning.callbacks.recommended import diagnostics
from lfp_lightning.callbacks.spectrum import FrequencySpectrum
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.observing.observation import Step
from lfp_lightning.observing.term import Term

__all__ = [
    "Diagnostic",
    "FrequencySpectrum",
    "LFPPrediction",
    "LearningForecast",
    "LyapunovExponents",
    "NotApplicableError",
    "Probe",
    "Step",
    "Term",
    "UsageError",
    "diagnostics",
]
