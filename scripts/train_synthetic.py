"""A wide two-layer network learns sin x, then sin 5x. The same run as `lfp fit --preset synthetic`."""

from pytorch_lightning import seed_everything

from lfp_lightning.callbacks import FrequencySpectrum, LearningForecast, LFPPrediction, LyapunovExponents
from lfp_lightning.data import SyntheticData
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.runs import train

if __name__ == "__main__":
    seed_everything(0)
    data = SyntheticData(frequencies=[1, 5], n_train=48, repeats=100)
    model = TwoLayerNet(data.in_features, width=8192, a_scale=10.0, w_scale=10.0, bias_range=4.0)
    callbacks = [FrequencySpectrum(schedule="log"), LFPPrediction(schedule="log"), LyapunovExponents(schedule="log")]
    callbacks += [LearningForecast(budget=0.05), FrequencySpectrum(split="val", name="held_out", schedule="log")]
    train(model, data, callbacks=callbacks, name="synthetic", max_epochs=20)
