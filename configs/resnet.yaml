# lightning-swarm launch -n 2 examples/resnet.py fit --config configs/resnet.yaml
seed_everything: 0
trainer:
  max_epochs: 20  # An epoch is only 7 steps: 57,000 images / 8,192.
  log_every_n_steps: 1
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  strategy:
    class_path: lightning_swarm.SwarmStrategy
    init_args:
      target_batch_size: 8192
      run_id: resnet
model:
  base_lr: 4e-3  # For a batch of 256. At 8,192 the peak is 4e-3 * sqrt(32) = 0.023.
  warmup: 0.1
data:
  path: /usr/share/datasets/fashion-mnist  # Where Debian's and Ubuntu's dataset-fashion-mnist puts it.
  batch_size: 256
