"""A SIREN fits a picture, coarse shapes first. The same run as `lfp fit --preset image`."""

from pytorch_lightning import seed_everything

from lfp_lightning.callbacks import FrequencySpectrum, LearningForecast
from lfp_lightning.data import ImageData
from lfp_lightning.models import CoordinateNet
from lfp_lightning.runs import train

if __name__ == "__main__":
    seed_everything(0)
    data = ImageData(batch_size=1024)
    model = CoordinateNet(data.in_features, out_features=data.out_features, lr=1e-4)
    callbacks = [
        FrequencySpectrum(schedule="log"),
        LearningForecast(schedule=[50, 100, 200]),
        FrequencySpectrum(schedule="log", split="val", name="held_out"),
    ]
    train(model, data, callbacks=callbacks, name="image", max_steps=2000)
