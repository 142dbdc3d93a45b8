# A 10-500-100-1 network fits 200 points of the 10-bit parity function, and does worse than chance on the other 824.
model:
  class_path: lfp_lightning.models.MLP
  init_args:
    hidden: [500, 100]
    lr: 5.0e-4
data:
  class_path: lfp_lightning.data.ParityData
  init_args:
    n_train: 200
    repeats: 10
trainer:
  max_epochs: 40
held_out: true
forecast:
  class_path: lfp_lightning.callbacks.LearningForecast
