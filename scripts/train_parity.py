"""A network fits 200 points of the parity function and fails on the rest. The same run as `lfp fit --preset parity`."""

from pytorch_lightning import seed_everything

from lfp_lightning.callbacks import FrequencySpectrum, LearningForecast, LFPPrediction, LyapunovExponents
from lfp_lightning.data import ParityData
from lfp_lightning.models import MLP
from lfp_lightning.runs import train

if __name__ == "__main__":
    seed_everything(0)
    data = ParityData(10, n_train=200, repeats=10)
    model = MLP(data.in_features, hidden=[500, 100], lr=5e-4)
    callbacks = [FrequencySpectrum(), LFPPrediction(), LyapunovExponents(), LearningForecast()]
    callbacks.append(FrequencySpectrum(split="val", name="held_out"))
    train(model, data, callbacks=callbacks, name="parity", max_epochs=40)
