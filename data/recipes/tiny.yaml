# Small enough to train on a laptop's CPU in seconds, with a batch that two nodes of 8 GPUs can share.
model:
  architecture: llama
  layers: 2
  hidden: 64
  heads: 4
  ffn: 128
  context: 64
  init_std: 0.1
optimizer: {lr: 7.0e-3, warmup_steps: 10}
global_batch_size: 16
micro_batch_size: 8
max_steps: 200
split: [96, 2, 2]
checkpoint_every: 50
validate_every: 50
validation_batches: 2
