"""The fixed cost of ``diagnostics()``: set-up, the first and last readings and the report, beside an earlier release's.

Each side runs in a new process, as ``python -m scripts.bench.cost.fixed WORKLOAD EPOCHS DEVICE``, so that it pays for
the imports that its report needs.
"""

import compileall
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from pytorch_lightning import Callback, Trainer

import lfp_lightning
from lfp_lightning.callbacks import Diagnostic, diagnostics
from scripts.bench.cost.harness import Comparison, benchmark
from scripts.bench.cost.libraries import epochs_of_a_long_run, timed_fit
from scripts.bench.cost.stopwatch import Stopwatch
from scripts.bench.problems import workloads

RELEASE = "e028811"
ROUNDS, STEPS = 3, 2
ROOT = Path(__file__).resolve().parents[3]


class _StopEarly(Callback):
    """Ends a run that was planned to be long, and whose probes were sized for that."""

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        trainer.should_stop = trainer.global_step >= STEPS


def _measure_here(workload: str, epochs: int, device: str) -> None:
    """Print, on the last line, the seconds, the probes' sizes and the package's folder."""
    train = getattr(workloads, workload)
    timed_fit(train, device, [_StopEarly()], epochs)  # so that the library's own first call is not counted
    callbacks, stopwatch = diagnostics(), Stopwatch()
    timed_fit(train, device, [_StopEarly(), *callbacks], epochs, profiler=stopwatch)
    watching = [one for one in callbacks if isinstance(one, Diagnostic) and one.history]
    sizes = ", ".join(f"{one.name} {one.context.get('probe_size')}" for one in watching)
    print(json.dumps([stopwatch.seconds, sizes, str(Path(lfp_lightning.__file__).resolve().parents[1])]))


def _measure_apart(tree: Path, workload: str, epochs: int, device: str) -> tuple[float, str]:
    """With the package of ``tree``, and these scripts."""
    command = [sys.executable, "-P", "-m", "scripts.bench.cost.fixed", workload, str(epochs), device]
    environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{ROOT}"}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds, sizes, package = json.loads(printed.splitlines()[-1])
    if Path(package) != tree:
        raise AssertionError(f"The package came from {package}, and not from {tree}.")
    return seconds, sizes


def _beside_the_release(workload: str, name: str, device: str) -> Comparison:
    epochs = epochs_of_a_long_run(getattr(workloads, workload), device)
    archive = subprocess.check_output(["git", "archive", RELEASE, "lfp_lightning"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        compileall.compile_dir(folder, quiet=1)  # as an installed package is
        trees = (ROOT, Path(folder).resolve())
        rounds = [[_measure_apart(tree, workload, epochs, device) for tree in trees] for _ in range(ROUNDS)]
    ours, peer = ([seconds for seconds, _ in side] for side in zip(*rounds, strict=True))
    extra = {"probes": rounds[-1][0][1], f"those of {RELEASE}": rounds[-1][1][1]}
    work = f"{name}: the set-up, first and last readings and report of diagnostics()"
    return Comparison(work, f"commit {RELEASE}", ours, peer, at_most=0.5, extra=extra)


@benchmark
def siren(device: str) -> Comparison:
    return _beside_the_release("siren", "A full-batch SIREN", device)


@benchmark
def nbeats(device: str) -> Comparison:
    return _beside_the_release("nbeats", "N-BEATS", device)


@benchmark
def resnet18(device: str) -> Comparison:
    return _beside_the_release("resnet18", "ResNet-18", device)


@benchmark
def fno(device: str) -> Comparison:
    return _beside_the_release("fno", "FNO", device)


if __name__ == "__main__":
    _measure_here(sys.argv[1], int(sys.argv[2]), sys.argv[3])
