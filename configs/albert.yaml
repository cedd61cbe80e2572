# A tiny ALBERT, which a CPU can train. For ALBERT-base's sizes, see docs/examples.md.
# lightning-swarm launch -n 2 examples/albert.py fit --config configs/albert.yaml --data.path book.txt
seed_everything: 0
trainer:
  max_steps: 1000
  val_check_interval: 200
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  strategy:
    class_path: lightning_swarm.SwarmStrategy
    init_args:
      target_batch_size: 128
      run_id: albert
model:
  embedding_size: 32
  hidden_size: 64
  heads: 2
  layers: 2
  lr: 5e-3
  warmup: 0.1
data:
  vocabulary: 1024
  length: 16
  batch_size: 64
