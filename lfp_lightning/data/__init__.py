"""The data sets, as LightningDataModules."""

from lfp_lightning.data.base import SupervisedData
from lfp_lightning.data.cifar10 import CIFAR10Data
from lfp_lightning.data.image import ImageData
from lfp_lightning.data.parity import ParityData
from lfp_lightning.data.synthetic import SyntheticData
from lfp_lightning.data.table import TableData

__all__ = ["CIFAR10Data", "ImageData", "ParityData", "SupervisedData", "SyntheticData", "TableData"]
