# lightning-swarm launch -n 2 examples/diffusion_lora.py fit --config configs/diffusion_lora.yaml
seed_everything: 0
trainer:
  max_steps: 40
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  strategy:
    class_path: lightning_swarm.SwarmStrategy
    init_args:
      target_batch_size: 16
      run_id: diffusion
model:
  pretrained: null  # A tiny random pipeline. Or stable-diffusion-v1-5/stable-diffusion-v1-5, with size: 512.
  size: 8
  lr: 5e-3
