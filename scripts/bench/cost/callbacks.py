"""What a spectrum reading and a step of the twin cost. The images are random: their values do not affect speed."""

import statistics
import time
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import FrequencySpectrum, LFPPrediction
from lfp_lightning.measure.spectra.fourier import EvenFourierSum
from lfp_lightning.models import ConvNet
from scripts.bench.cost.harness import Comparison, alternate, benchmark, seconds
from scripts.bench.cost.stopwatch import Stopwatch

BATCH_SIZE = 128


def _images(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    brightness = torch.rand(count, 1, 1, 1, generator=generator)
    return TensorDataset(
        brightness * torch.rand(count, 3, 32, 32, generator=generator), (10 * brightness).long().flatten()
    )


def _fit(device: str, callbacks: list[Callback], data: TensorDataset, **settings: Any) -> ConvNet:
    torch.manual_seed(0)
    model = ConvNet(out_features=10, task="classification")
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator=device, devices=1, callbacks=callbacks, **quiet, **settings).fit(
        model, DataLoader(data, BATCH_SIZE)
    )
    return model


class _TimedTwin(LFPPrediction):
    """Splits each batch's time into the twin's and the network's."""

    def __init__(self, device: str) -> None:
        super().__init__(every_n_epochs=None, probe_size=64, strict=True)
        self.device = device
        self.twin: list[float] = []
        self.network_times: list[float] = []

    def before_batch(self, *arguments: Any) -> None:
        self.twin.append(seconds(partial(super().before_batch, *arguments), self.device))
        self._started = time.perf_counter()

    def before_step(self, *arguments: Any) -> None:
        seconds(lambda: None, self.device)
        self._between = seconds(partial(super().before_step, *arguments), self.device)

    def after_step(self, *arguments: Any) -> None:
        seconds(lambda: None, self.device)
        self.network_times.append(time.perf_counter() - self._started - self._between)
        self.twin[-1] += self._between + seconds(partial(super().after_step, *arguments), self.device)


@benchmark
def twin_step(device: str) -> Comparison:
    """`strict` makes the run fail unless the twin's first gradient is the network's."""
    timed = _TimedTwin(device)
    _fit(device, [timed], _images(20 * BATCH_SIZE), max_epochs=4)
    ours, peer = (
        [sum(times[i : i + 10]) / 10 for i in range(10, 80, 10)] for times in (timed.twin, timed.network_times)
    )
    return Comparison("One step of the linearised twin", "one step of the CIFAR-10 network", ours, peer, at_most=1.9)


class _TimedReadings(Callback):
    """Before each step, notes the spectrum's time since the last, and times a bare forward pass on its probe."""

    def __init__(self, device: str, data: TensorDataset) -> None:
        self.device = device
        self.x, self.y = (tensor.to(device) for tensor in data.tensors)
        self.spectrum = FrequencySpectrum(every_n_steps=1, probe_size=len(data), strict=True)
        self.stopwatch = Stopwatch(leave_out=_TimedReadings)
        self.readings: list[float] = []
        self.forwards: list[float] = []

    @property
    def set_up(self) -> float:
        """The first step's time also holds the readings at steps 0 and 1."""
        return self.readings[0] - 2 * statistics.median(self.readings[1:])

    def on_train_batch_start(self, trainer: Trainer, model: LightningModule, *_: object) -> None:
        if not trainer.global_step:
            return
        self.readings.append(self.stopwatch.seconds - sum(self.readings))
        outputs: list[torch.Tensor] = []
        with torch.no_grad():  # in chunks, which on a CPU is faster than all at once
            self.forwards.append(seconds(lambda: outputs.extend(map(model, self.x.split(BATCH_SIZE))), self.device))
        residual = torch.cat(outputs).softmax(1) - torch.nn.functional.one_hot(self.y, 10)
        spread = torch.nn.functional.one_hot(self.y, 10).float().var(0, correction=0).sum().sqrt()
        torch.testing.assert_close(
            self.spectrum.history[-1]["mean_error"], float(residual.mean(0).norm() / spread), rtol=1e-3, atol=0
        )


def _readings(device: str, probe_size: int) -> _TimedReadings:
    timed = _TimedReadings(device, data := _images(probe_size))
    _fit(device, [timed, timed.spectrum], data, max_steps=9, profiler=timed.stopwatch)
    return timed


@benchmark
def spectrum_reading(device: str) -> Comparison:
    timed = _readings(device, 2048)
    work, extra = "One spectrum reading on 2,048 images", {"set-up": f"{timed.set_up:.1f} s"}
    return Comparison(work, "the bare forward pass", timed.readings[1:], timed.forwards[1:], at_most=1.15, extra=extra)


@benchmark
def spectrum_at_ten_times_the_probe(device: str) -> Comparison:
    usual, large = _readings(device, 2048), _readings(device, 20480)
    extra = {"set-up": f"{large.set_up:.1f} s, against {usual.set_up:.1f} s"}
    work = "One spectrum reading on 20,480 images"
    return Comparison(work, "2,048 images", large.readings[1:], usual.readings[1:], at_most=12, extra=extra)


@benchmark
def scattered_spectrum(device: str) -> Comparison:
    """Both on the CPU, with their plans made, and to the same tolerance."""
    import finufft  # not at the top: a Mac does not have it

    generator = torch.Generator().manual_seed(0)
    t = torch.rand(10**6, dtype=torch.float64, generator=generator) * 6 - 3
    values = (t.sin() + (300 * t).sin())[:, None]
    ours = EvenFourierSum(t, 1.0, 1024)
    plan = finufft.Plan(1, (2 * 1024 + 1,), eps=1e-12, isign=-1, nthreads=torch.get_num_threads())
    plan.setpts(t.numpy())

    def peer() -> Any:
        return plan.execute(values[:, 0].numpy().astype(complex))[1025:] / len(t)

    torch.testing.assert_close(ours(values)[:, 0], torch.from_numpy(peer()), rtol=0, atol=1e-10)
    times = alternate(partial(ours, values), peer, rounds=21, warm_up=3)
    return Comparison("Spectrum of 10⁶ scattered points at 1,024 frequencies", "FINUFFT", *times, at_most=1.2)
