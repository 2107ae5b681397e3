# Small enough to train on a laptop's CPU in seconds.
model:
  architecture: llama
  layers: 2
  hidden: 64
  heads: 4
  ffn: 128
  context: 128
  init_std: 0.1
optimizer: {lr: 1.0e-2, warmup_steps: 10}
global_batch_size: 16
micro_batch_size: 8
max_steps: 100
split: [96, 2, 2]
checkpoint_every: 50
validate_every: 50
validation_batches: 2
