# Trains the head alone, then everything with another optimizer and a schedule.
# lightning-swarm launch -n 2 examples/digits.py fit --config configs/digits_changes.yaml
seed_everything: 0
trainer:
  max_epochs: 5
  log_every_n_steps: 1
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  strategy:
    class_path: lightning_swarm.SwarmStrategy
    init_args:
      target_batch_size: 64
      changes:
        - step: 0
          freeze: [backbone]
        - epoch: 1
          unfreeze: [backbone]
          optimizer:
            class_path: torch.optim.SGD
            init_args: {lr: 1e-1, momentum: 0.9}
          scheduler:
            class_path: torch.optim.lr_scheduler.CosineAnnealingLR
            init_args: {T_max: 92}
