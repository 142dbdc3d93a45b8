"""The networks, as LightningModules."""

from lfp_lightning.models.base import SupervisedModule
from lfp_lightning.models.conv_net import ConvNet
from lfp_lightning.models.coordinate_net import CoordinateNet
from lfp_lightning.models.deep_narrow import DeepNarrowNet
from lfp_lightning.models.mlp import MLP
from lfp_lightning.models.two_layer import TwoLayerNet

__all__ = ["MLP", "ConvNet", "CoordinateNet", "DeepNarrowNet", "SupervisedModule", "TwoLayerNet"]
