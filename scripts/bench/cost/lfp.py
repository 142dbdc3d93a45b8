"""The LFP prediction and the empirical tangent kernel, beside neural-tangents and torch.func, and at large sizes."""

import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lfp_lightning.measure.tangent.kernel import tangent_kernel
from lfp_lightning.theory.descent import KernelDescent
from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel
from scripts.bench.cost.harness import Comparison, alternate, benchmark, seconds

PEER_PYTHON = Path(__file__).parents[3] / ".venv-neural-tangents" / "bin" / "python"
SCALES = (10.0, 10.0, 2.0)
KERNEL = TwoLayerKernel(*SCALES)
LR = 2e-4  # about 1 / λ_max for that kernel on every data set below
READINGS, STEPS_BETWEEN_READINGS = 100, 100

Peer = Callable[[str], tuple[float, Tensor]]


@contextmanager
def neural_tangents(**problem: Any) -> Iterator[Peer]:
    """A function that has the peer do some named work, and returns the peer's own timing and its answer."""
    if not PEER_PYTHON.exists():
        raise FileNotFoundError(f"There is no {PEER_PYTHON}. Run `make bench`, which creates it.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problem.npz")
        np.savez(path, **problem)
        # -P keeps this folder's modules from shadowing the peer's imports.
        command = [str(PEER_PYTHON), "-P", str(Path(__file__).with_name("lfp_peer.py")), str(path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def ask(work: str) -> tuple[float, Tensor]:
                assert process.stdin and process.stdout
                print(work, file=process.stdin, flush=True)
                return float(process.stdout.readline()), torch.from_numpy(np.load(path.with_name("answer.npy")))

            yield ask


def fastest(peer: Peer, works: list[str]) -> tuple[str, float]:
    """The peer's quickest way and its seconds, after a first call that compiles."""
    best = {work: min(peer(work)[0] for _ in range(3)) for work in works}
    return min(best.items(), key=lambda item: item[1])


def agreement(ours: Tensor, theirs: Tensor, tolerance: float) -> str:
    distance = float((ours.cpu() - theirs.cpu()).norm() / theirs.norm())
    if not distance < tolerance:
        raise AssertionError(f"The two answers differ by {distance:.2g}, and should agree within {tolerance:g}.")
    return f"{distance:.1e}"


def sines(n: int, d: int, device: str, seed: int = 0) -> tuple[Tensor, Tensor]:
    """A slow and a fast wave, at random points of a cube whose corners have norm 1.5."""
    generator = torch.Generator().manual_seed(seed)
    x = (2 * torch.rand(n, d, dtype=torch.float64, generator=generator) - 1) * 1.5 / math.sqrt(d)
    phase = x.sum(1, keepdim=True)
    return x.to(device), (torch.sin(2 * phase) + torch.sin(8 * phase)).to(device)


def advance(descent: KernelDescent, steps: int = 1, rows: Tensor | None = None) -> None:
    for _ in range(steps):
        descent.step(descent.gradient(rows), LR)


def step_and_read(descent: KernelDescent, probe: Tensor, times: int) -> None:
    for _ in range(times):
        advance(descent)
        descent.displacement(probe)


@benchmark
def readings(device: str) -> Comparison:
    (x, y), (probe, _) = sines(4000, 2, device), sines(1000, 2, device, seed=1)

    def from_nothing() -> Tensor:
        descent, outputs = KernelDescent(KERNEL, x, y), []
        for _ in range(READINGS):
            advance(descent, STEPS_BETWEEN_READINGS)
            outputs.append(descent.displacement(probe))
        return torch.stack(outputs)

    times = LR * STEPS_BETWEEN_READINGS * np.arange(1, READINGS + 1)
    with neural_tangents(x=x.cpu(), y=y.cpu(), probe=probe.cpu(), times=times, scales=SCALES) as peer:
        # The peer integrates gradient flow and we take the steps, so the two differ by the discretisation.
        extra = {"agreement": agreement(from_nothing(), peer("all times at once")[1], 1e-3)}
        whole = [(seconds(from_nothing, device), peer("all times at once")[0]) for _ in range(3)]
    work = f"KernelDescent on 4,000 points in 2-D, from nothing to the {READINGS}th reading of 1,000 probe points"
    beside = "neural-tangents' gradient_descent_mse, float64, all times in one call"
    ours, theirs = map(list, zip(*whole, strict=True))
    return Comparison(work, beside, ours, theirs, faster=3, extra=extra)


def checked_against_dense_rows(descent: KernelDescent, x: Tensor) -> dict[str, str]:
    reference = KERNEL(x[:8], x) @ descent.state_dict()["alpha"]
    return {"agreement with dense rows": agreement(descent.displacement(x)[:8], reference, 1e-9)}


@benchmark
def million_points_on_a_line(device: str) -> Comparison:
    x, y = sines(10**6, 1, device)
    large, small = KernelDescent(KERNEL, x, y), KernelDescent(KERNEL, x[: 10**5], y[: 10**5])
    ours, peer = alternate(partial(advance, large, 10), partial(advance, small, 10), device=device)
    extra = checked_against_dense_rows(large, x.sort(0).values)  # the order of its α
    work = "Ten live LFP steps in 1-D at 10⁶ points"
    return Comparison(work, "itself at 10⁵", ours, peer, at_most=15, memory_limit_mb=1000, extra=extra)


@benchmark
def ten_dimensions(device: str) -> Comparison:
    (x, y), (probe, _) = sines(50_000, 10, device), sines(1000, 10, device, seed=1)
    descent = KernelDescent(KERNEL, x, y)
    advance(descent)
    extra = {
        "a full-batch step": f"{seconds(partial(advance, descent), device):.3g} s",
        "a step of 128": f"{seconds(partial(advance, descent, 10, torch.arange(128)), device) / 10:.3g} s",
        "the first reading of 1,000": f"{seconds(partial(descent.displacement, probe), device):.3g} s",
    }
    extra |= checked_against_dense_rows(descent, x)
    work = "Live LFP in 10-D at 50,000 points"
    return Comparison(work, "a dense kernel, 20 GB", [], [], memory_limit_mb=2000, extra=extra)


@benchmark
def ten_times_the_probe(device: str) -> Comparison:
    (x, y), (probe, _) = sines(4000, 2, device), sines(10_000, 2, device, seed=1)

    def timed(points: Tensor) -> float:
        return seconds(partial(step_and_read, KernelDescent(KERNEL, x, y), points, READINGS), device)

    ours, peer = zip(*((timed(probe), timed(probe[:1000])) for _ in range(3)), strict=True)
    work = f"{READINGS} LFP steps and readings at 10,000 probe points"
    return Comparison(work, "itself at 1,000", list(ours), list(peer), at_most=15)


def torch_func_kernel(model: nn.Module, x: Tensor) -> Tensor:
    """The Jacobian contraction of torch.func's tutorial, with one Jacobian serving both sides."""
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def output(values: dict[str, Tensor], point: Tensor) -> Tensor:
        return torch.func.functional_call(model, values, (point[None],))[0, 0]

    jacobians = torch.vmap(torch.func.jacrev(output), (None, 0))(parameters, x).values()
    return torch.stack([part.flatten(1) @ part.flatten(1).T for part in jacobians]).sum(0)


@benchmark
def empirical_kernel(device: str) -> Comparison:
    torch.manual_seed(0)
    layers = [nn.Linear(10, 500), nn.Linear(500, 100), nn.Linear(100, 1)]
    x = torch.randn(500, 10).sign()
    weights = {
        f"{name}{i}": p.detach().numpy() for i, layer in enumerate(layers) for name, p in layer.named_parameters()
    }
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).to(device)
    ours, recipe = partial(tangent_kernel, model, x.to(device)), partial(torch_func_kernel, model, x.to(device))
    agreement(ours(), recipe(), 1e-5)
    recipe_seconds = min(seconds(recipe, device) for _ in range(3))
    with neural_tangents(x=x, **weights) as peer:
        work, best = fastest(peer, ["jacobian_contraction", "ntk_vector_products", "structured_derivatives"])
        extra = {"agreement": agreement(ours(), peer(work)[1], 1e-5), "torch.func": f"{recipe_seconds:.3g} s"}
        rival = (lambda: peer(work)[0]) if best < recipe_seconds else partial(seconds, recipe, device)
        # The best of three on both sides, since each process empties the other's caches.
        rounds = [(min(seconds(ours, device) for _ in range(3)), min(rival() for _ in range(3))) for _ in range(9)]
    beside = f"neural-tangents' {work}, jit" if best < recipe_seconds else "torch.func's recipe"
    mine, theirs = map(list, zip(*rounds, strict=True))
    return Comparison(
        "Empirical tangent kernel, 500 points, the parity MLP", beside, mine, theirs, faster=0.8, extra=extra
    )
