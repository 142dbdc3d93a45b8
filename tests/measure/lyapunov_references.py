"""Plain dense float64 versions of the Lyapunov measurements, and small networks to try them on."""

import copy
from itertools import pairwise

import torch
from torch import nn


def gaussian_layers(widths, gain=1.0, activation=nn.Tanh, bias_std=0.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    layers = []
    for fan_in, fan_out in pairwise(widths):
        linear = nn.Linear(fan_in, fan_out)
        linear.weight.data.normal_(0, gain / fan_in**0.5, generator=generator)
        linear.bias.data.normal_(0, bias_std, generator=generator)
        layers.append(nn.Sequential(linear, activation()))
    return layers


def inputs(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def dense_jacobian(function, row):
    return torch.autograd.functional.jacobian(lambda r: function(r[None]).flatten(), row.double()).flatten(1)


def dense_log_singular_values(model, x):
    model = copy.deepcopy(model).double().eval()
    return torch.stack([torch.linalg.svdvals(dense_jacobian(model, row)).log() for row in x])
