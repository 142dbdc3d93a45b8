# A SIREN fits 90% of a picture's pixels, coarse shapes first, and is judged on the other 10%: 2,000 updates of Adam.
model:
  class_path: lfp_lightning.models.CoordinateNet
  init_args:
    lr: 1.0e-4
data:
  class_path: lfp_lightning.data.ImageData
  init_args:
    batch_size: 1024
trainer:
  max_steps: 2000
held_out: true
spectrum:
  init_args:
    schedule: log
forecast:
  class_path: lfp_lightning.callbacks.LearningForecast
  init_args:
    schedule: [50, 100, 200]
lfp: null
lyapunov: null
