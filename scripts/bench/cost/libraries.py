"""What the callbacks cost inside other people's libraries. Each figure is a whole ``fit``, with set-up and readings."""

import math
import tempfile
from collections.abc import Sequence
from functools import partial

from pytorch_lightning import Callback

from lfp_lightning.callbacks import Diagnostic, LFPPrediction, LyapunovExponents, diagnostics
from scripts.bench.cost.harness import Comparison, benchmark, seconds
from scripts.bench.cost.stopwatch import Stopwatch
from scripts.bench.problems import workloads
from scripts.bench.problems.workloads import Workload

EPOCH, EPOCHS = 50, 2
ROUNDS = 3  # Two plain fits can differ by as much as the exponents cost.
LONG_RUN_SECONDS = 180


def timed_fit(
    workload: Workload,
    device: str,
    callbacks: Sequence[Callback],
    epochs: int = EPOCHS,
    steps: int = EPOCH,
    profiler: Stopwatch | None = None,
) -> float:
    """The seconds of a whole ``fit`` with ``steps`` in each epoch."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": device, "devices": 1, "max_epochs": epochs, "default_root_dir": folder, **quiet}
        taken = seconds(
            partial(workload, options | {"callbacks": list(callbacks), "profiler": profiler}, steps), device
        )
    for callback in callbacks:
        if isinstance(callback, Diagnostic) and callback.failures:
            raise AssertionError(f"{callback.name} failed, so its time says nothing: {callback.failures[0]}")
    return taken


def _single_callbacks(workload: Workload, name: str, device: str) -> list[Comparison]:
    timed_fit(workload, device, [], 1, 10)
    rounds = [
        [timed_fit(workload, device, callbacks) for callbacks in ([LFPPrediction()], [], [LyapunovExponents()])]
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


def epochs_of_a_long_run(workload: Workload, device: str) -> int:
    """As many as take three minutes with no callbacks."""
    timed_fit(workload, device, [], 1, 10)
    short, long = (timed_fit(workload, device, [], 1, steps) for steps in (10, 10 + EPOCH))
    return math.ceil(LONG_RUN_SECONDS / (long - short))


def _recommended(workload: Workload, name: str, device: str) -> Comparison:
    epochs, callbacks, stopwatch = epochs_of_a_long_run(workload, device), diagnostics(), Stopwatch()
    whole = timed_fit(workload, device, callbacks, epochs, profiler=stopwatch)
    watching = [one for one in callbacks if isinstance(one, Diagnostic) and one.history]
    readings = ", ".join(f"{one.name} {len(one.history)}" for one in watching) + f" in {stopwatch.seconds:.1f} s"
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
