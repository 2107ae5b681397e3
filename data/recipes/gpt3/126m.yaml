# GPT-3 Small, on 315 billion tokens.
model:
  architecture: gpt
  layers: 12
  hidden: 768
  heads: 12
  context: 2048
  dropout: 0.1
  init_std: 0.023
  tie_embeddings: true
optimizer: {lr: 6.0e-4, warmup_steps: 636}
global_batch_size: 256
micro_batch_size: 16
max_steps: 600000
