"""A small convolutional network learns CIFAR-10. The same run as `lfp fit --preset cifar10`."""

import argparse

from pytorch_lightning import seed_everything

from lfp_lightning.callbacks import FrequencySpectrum, LearningForecast, LFPPrediction, LyapunovExponents
from lfp_lightning.data import CIFAR10Data
from lfp_lightning.models import ConvNet
from lfp_lightning.runs import train

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="data", help="a folder of class folders, or where to download to")
    seed_everything(0)
    data = CIFAR10Data(parser.parse_args().data_dir, batch_size=128)
    model = ConvNet(data.input_shape, channels=[32, 64], out_features=data.out_features, task=data.task, lr=1e-3)
    held_out = FrequencySpectrum(split="val", name="held_out")
    callbacks = [FrequencySpectrum(), LFPPrediction(), LyapunovExponents(), LearningForecast(budget=0.05), held_out]
    train(model, data, callbacks=callbacks, name="cifar10", max_epochs=10)
