"""What ``watch`` costs a loop of one's own on the steps at which it reads nothing."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import lfp_lightning
from lfp_lightning.record import Record
from scripts.bench.cost.harness import Comparison, benchmark, seconds
from scripts.bench.networks import mlp
from scripts.bench.problem import squared_error

ROUNDS, STEPS = 7, 500


def _looks(records: list[Record]) -> int:
    """The readings so far, and the forecast's measurements between its own."""
    return sum(len(record.history) + len(record.context.get("measured_steps", ())) for record in records)


@benchmark
def idle_step(device: str) -> Comparison:
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 256, device=device)[:, None]
    y, net = (3 * x).sin() + (15 * x).sin(), mlp([1, 64, 64, 64, 1], nn.Tanh).to(device)
    optimizer = torch.optim.Adam(net.parameters())

    def update() -> None:
        optimizer.zero_grad()
        squared_error(net, x, y).backward()
        optimizer.step()

    rounds = []
    with (
        tempfile.TemporaryDirectory() as folder,
        lfp_lightning.watch(
            net,
            loss=lambda batch: squared_error(net, *batch),
            train=(x, y),
            optimizer=optimizer,
            report_path=Path(folder, "report.html"),
        ) as watching,
    ):
        for _ in range(1 + ROUNDS):
            idle = []
            for _ in range(STEPS):
                looks, training = _looks(watching.records), seconds(update, device)
                began = time.perf_counter()
                watching.step()
                taken = time.perf_counter() - began
                if _looks(watching.records) == looks:
                    idle.append((taken, training))
            rounds.append([statistics.mean(side) for side in zip(*idle, strict=True)])
    ours, peer = map(list, zip(*rounds[1:], strict=True))
    work = "`watching.step()` when nothing is due"
    return Comparison(work, "a step of a 3 × 64 MLP on 256 points", ours, peer, at_most=0.02)
