# Two convolutions and a linear layer learn CIFAR-10, its low frequencies better than its high ones.
model:
  class_path: lfp_lightning.models.ConvNet
  init_args:
    channels: [32, 64]
    lr: 1.0e-3
data:
  class_path: lfp_lightning.data.CIFAR10Data
  init_args:
    batch_size: 128
trainer:
  max_epochs: 10
held_out: true
forecast:
  class_path: lfp_lightning.callbacks.LearningForecast
  init_args:
    budget: 0.05
