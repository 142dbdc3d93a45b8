# A wide two-layer network learns sin x, then sin 5x, as the LFP model predicts: 2,000 full-batch updates.
model:
  class_path: lfp_lightning.models.TwoLayerNet
  init_args:
    width: 8192
    a_scale: 10.0
    w_scale: 10.0
    bias_range: 4.0
data:
  class_path: lfp_lightning.data.SyntheticData
trainer:
  max_epochs: 20
held_out: true
spectrum:
  init_args:
    schedule: log
lfp:
  init_args:
    schedule: log
lyapunov:
  init_args:
    schedule: log
forecast:
  class_path: lfp_lightning.callbacks.LearningForecast
  init_args:
    budget: 0.05
