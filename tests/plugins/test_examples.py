"""The plugins in callbacks/, against closed forms."""

import ast
import importlib
import inspect
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from callbacks.fp_energy import FPEnergy
from callbacks.layer_spectra import LayerSpectra
from callbacks.sharpness import Sharpness
from lfp_lightning.testing.subject import Subject, subject_data
from tests.callbacks.harness import PLUGINS

LINE = torch.linspace(-math.pi, math.pi, 400, dtype=torch.float64)[:, None]


@pytest.mark.parametrize("plugin", PLUGINS)
def test_short_and_on_the_public_api(plugin):
    source = Path(inspect.getfile(plugin)).read_text(encoding="utf-8")
    assert len(source.splitlines()) < 60
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lfp_lightning"):
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


def test_sharpness_of_least_squares_is_the_top_eigenvalue_of_the_moments():
    model, (x, y) = Subject(), subject_data().tensors
    model.net = nn.Linear(2, 1)
    design = torch.cat([x, torch.ones(len(x), 1)], dim=1).double()
    expected = torch.linalg.eigvalsh(2 * design.T @ design / len(x))[-1].item()
    assert Sharpness().read(model, (x, y))["top_eigenvalue"] == pytest.approx(expected, rel=1e-4)


def test_energy_of_a_sine_is_the_integral_of_its_squared_slope():
    energy = FPEnergy(forward=lambda model, x: (3 * x).sin()).read(nn.Identity(), LINE)["energy"]
    assert energy == pytest.approx(9 * math.pi, rel=1e-3)


def test_layer_spectra_show_where_the_high_frequencies_enter():
    class Ripple(nn.Module):
        def forward(self, x):
            return (40 * x).sin()

    model = nn.Sequential(nn.Linear(1, 1), Ripple(), nn.Linear(1, 1)).double()
    nn.init.ones_(model[0].weight)
    before, after, output = LayerSpectra().read(model, LINE)["high_share"].tolist()
    assert before < 0.1
    assert after == pytest.approx(output) == pytest.approx(1, abs=0.02)
