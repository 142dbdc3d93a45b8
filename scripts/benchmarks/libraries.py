"""What the callbacks cost inside other people's libraries. Each figure is a whole ``fit``, with set-up and readings."""

import math
import tempfile
import time
from functools import partial
from typing import Any

from pytorch_lightning import Callback

from lfp_lightning.callbacks import Diagnostic, LFPPrediction, LyapunovExponents, diagnostics
from scripts.benchmarks import workloads
from scripts.benchmarks.harness import Comparison, benchmark, seconds
from scripts.benchmarks.workloads import Workload

EPOCH, EPOCHS = 50, 2
ROUNDS = 3  # Two plain fits can differ by as much as the exponents cost.
LONG_RUN_SECONDS = 180


def _fit(workload: Workload, device: str, callbacks: list[Any], epochs: int = EPOCHS, steps: int = EPOCH) -> float:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": device, "devices": 1, "max_epochs": epochs, "default_root_dir": folder, **quiet}
        taken = seconds(partial(workload, options | {"callbacks": callbacks}, steps), device)
    for callback in callbacks:
        if isinstance(callback, Diagnostic) and callback.failures:
            raise AssertionError(f"{callback.name} failed, so its time says nothing: {callback.failures[0]}")
    return taken


def _single_callbacks(workload: Workload, name: str, device: str) -> list[Comparison]:
    _fit(workload, device, [], 1, 10)
    rounds = [
        [_fit(workload, device, callbacks) for callbacks in ([LFPPrediction()], [], [LyapunovExponents()])]
        for _ in range(ROUNDS)
    ]
    twin, plain, exponents = map(list, zip(*rounds, strict=True))
    return [
        Comparison(f"{name}, {EPOCHS} epochs of {EPOCH} steps, with {callback}", "no callbacks", taken, plain, limit)
        for callback, taken, limit in (("LFPPrediction", twin, 3.0), ("LyapunovExponents", exponents, 1.2))
    ]


@benchmark
def single_nbeats(device: str) -> list[Comparison]:
    return _single_callbacks(workloads.nbeats, "N-BEATS", device)


@benchmark
def single_resnet18(device: str) -> list[Comparison]:
    return _single_callbacks(workloads.resnet18, "ResNet-18", device)


@benchmark
def single_distilbert(device: str) -> list[Comparison]:
    return _single_callbacks(workloads.distilbert_with_lora, "DistilBERT with LoRA", device)


@benchmark
def single_fno(device: str) -> list[Comparison]:
    return _single_callbacks(workloads.fno, "FNO", device)


class _Stopwatch:
    """Adds up the time in some callbacks' hooks and in the strategy's, where their set-up and last reading lie.

    Two runs of three minutes differ by more than the 5% in question, so the callbacks are timed within one.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        self.seconds = 0.0
        for callback in callbacks:
            for name in (name for name in vars(Callback) if name.startswith("on_") or name == "setup"):
                if getattr(type(callback), name) is not getattr(Callback, name):
                    self._time(callback, name)

    def _time(self, owner: Any, name: str) -> None:
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - began

        setattr(owner, name, timed)

    def as_last_callback(self) -> Callback:
        stopwatch = self

        class TimeTheStrategy(Callback):
            def on_train_start(self, trainer: Any, pl_module: Any) -> None:
                for name in ("on_train_batch_start", "on_train_end"):
                    stopwatch._time(trainer.strategy, name)

        return TimeTheStrategy()


def _recommended(workload: Workload, name: str, device: str) -> Comparison:
    _fit(workload, device, [], 1, 10)
    short, long = (_fit(workload, device, [], 1, steps) for steps in (10, 10 + EPOCH))
    epochs = math.ceil(LONG_RUN_SECONDS / (long - short))
    stopwatch = _Stopwatch(callbacks := diagnostics())
    whole = _fit(workload, device, [*callbacks, stopwatch.as_last_callback()], epochs)
    watching = [one for one in callbacks if isinstance(one, Diagnostic) and one.history]
    readings = ", ".join(f"{one.name} {len(one.history)} in {one.options.budget.spent:.1f} s" for one in watching)
    work = f"{name}, {epochs * EPOCH:,} steps, with diagnostics() and its report"
    beside = "the same run's time outside the callbacks"
    return Comparison(work, beside, [whole], [whole - stopwatch.seconds], at_most=1.05, extra={"readings": readings})


@benchmark
def recommended_siren(device: str) -> Comparison:
    return _recommended(workloads.siren, "A full-batch SIREN", device)


@benchmark
def recommended_nbeats(device: str) -> Comparison:
    return _recommended(workloads.nbeats, "N-BEATS", device)


@benchmark
def recommended_resnet18(device: str) -> Comparison:
    return _recommended(workloads.resnet18, "ResNet-18", device)


@benchmark
def recommended_fno(device: str) -> Comparison:
    return _recommended(workloads.fno, "FNO", device)
