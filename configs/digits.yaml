# lightning-swarm launch -n 2 examples/digits.py fit --config configs/digits.yaml
seed_everything: 0
trainer:
  max_epochs: 5
  log_every_n_steps: 1
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  strategy:
    class_path: lightning_swarm.SwarmStrategy
    init_args:
      target_batch_size: 64
      run_id: digits
      grad_compression: fp16
      optimizer_kwargs:
        average_state_every: 5
model:
  lr: 3e-3
