# lightning-swarm launch -n 2 examples/finetune_gpt2.py fit --config configs/finetune_gpt2.yaml --data.path book.txt
seed_everything: 0
trainer:
  max_steps: 100
  log_every_n_steps: 1
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  gradient_clip_val: 1.0
  strategy:
    class_path: lightning_swarm.SwarmStrategy
    init_args:
      target_batch_size: 16
      run_id: gpt2
      memory:
        optimizer_state: 8bit
        activation_checkpointing: [GPT2Block]
model:
  name: distilbert/distilgpt2
  frozen_layers: 4
