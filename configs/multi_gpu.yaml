# Any run on all of a machine's GPUs:
#   lfp fit --preset cifar10 --config configs/multi_gpu.yaml
# Our data modules count batch_size over all devices, so the learning rate needs no change.
trainer:
  accelerator: gpu
  devices: auto
  num_nodes: 1
  strategy: ddp
