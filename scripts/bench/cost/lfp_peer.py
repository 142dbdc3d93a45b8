"""neural-tangents' side of the LFP benchmarks. It runs in .venv-neural-tangents, and knows nothing of this package.

It reads its problem from the NPZ file that it is given. For each line on its input it does the named work once, saves
the answer as ``answer.npy`` beside that file, and prints the seconds taken.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import neural_tangents as nt
import numpy as np


@jax.jit
def plane_kernel(x: Any, x2: Any, a: float, r: float, reach: float) -> Any:
    """The closed-form kernel of the two-layer ReLU network in two dimensions."""
    difference = x[:, None] - x2
    delta = jnp.linalg.norm(difference, axis=-1)
    unit = difference / jnp.maximum(delta, 1e-300)[..., None]
    inner, slope = x @ x2.T, 2 / np.pi
    along = (x[:, None] * unit).sum(-1) * (x2 * unit).sum(-1)
    cubic = reach**2 / 6 + inner / 4 + slope * delta**3 / (36 * reach)
    linear = 1 / 2 - slope * delta / (4 * reach)
    rotation = inner / 4 - slope * delta * (2 * inner - along) / (12 * reach)
    return (a**2 + r**2) * cubic + (a * r) ** 2 * linear + a**2 * rotation


def prediction_work(problem: Any) -> dict[str, Callable[[], Any]]:
    jax.config.update("jax_enable_x64", True)
    x, y, probe, times = (jnp.asarray(problem[key]) for key in ("x", "y", "probe", "times"))

    def set_up() -> Callable[[Any], Any]:
        train, test = (plane_kernel(points, x, *problem["scales"]) for points in (x, probe))
        predict = nt.predict.gradient_descent_mse(train, y)
        return partial(predict, fx_train_0=None, fx_test_0=0.0, k_test_train=test)

    return {"all times at once": lambda: set_up()(times)}


def tangent_kernel_work(problem: Any) -> dict[str, Callable[[], Any]]:
    x = jnp.asarray(problem["x"])
    layers = [(jnp.asarray(problem[f"weight{i}"].T), jnp.asarray(problem[f"bias{i}"])) for i in range(3)]

    def network(parameters: Any, inputs: Any) -> Any:
        for weight, bias in parameters[:-1]:
            inputs = jax.nn.relu(inputs @ weight + bias)
        return inputs @ parameters[-1][0] + parameters[-1][1]

    methods = ("JACOBIAN_CONTRACTION", "NTK_VECTOR_PRODUCTS", "STRUCTURED_DERIVATIVES")
    kernels = {
        name: nt.empirical_ntk_fn(network, vmap_axes=0, implementation=nt.NtkImplementation[name]) for name in methods
    }
    return {name.lower(): partial(jax.jit(kernel), x, None, layers) for name, kernel in kernels.items()}


def main() -> None:
    path = Path(sys.argv[1])
    problem = np.load(path)
    works = prediction_work(problem) if "times" in problem else tangent_kernel_work(problem)
    for line in sys.stdin:
        start = time.perf_counter()
        answer = works[line.strip()]().block_until_ready()
        seconds = time.perf_counter() - start
        np.save(path.with_name("answer.npy"), answer)
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
