# From order to chaos in a deep, narrow network, and what that does to learning sin x + sin 5x:
#   wandb sweep configs/sweep.yaml
#   wandb agent SWEEP_ID
name: gain-and-width
project: lfp-lightning
method: grid
metric:
  name: val/loss
  goal: minimize
parameters:
  model.gain:
    values: [0.5, 1.0, 1.5, 2.0, 3.0]
  model.width:
    values: [4, 16, 64]
command:
  - ${env}
  - lfp
  - fit
  - --preset=synthetic
  - --model=DeepNarrowNet
  - ${args}
