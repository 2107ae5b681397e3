# A GPT-3 of 5 billion parameters, on 315 billion tokens.
model:
  architecture: gpt
  layers: 24
  hidden: 4096
  heads: 32
  context: 2048
  dropout: 0.1
  init_std: 0.01
  tie_embeddings: true
optimizer: {lr: 1.6e-4, warmup_steps: 115}
global_batch_size: 2048
micro_batch_size: 4
max_steps: 75000
