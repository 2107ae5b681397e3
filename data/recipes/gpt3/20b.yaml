# A GPT-3 of 20 billion parameters, on 315 billion tokens.
model:
  architecture: gpt
  layers: 44
  hidden: 6144
  heads: 48
  context: 2048
  dropout: 0.1
  init_std: 0.008165
  tie_embeddings: true
optimizer: {lr: 1.4e-4, warmup_steps: 115}
global_batch_size: 2048
micro_batch_size: 2
max_steps: 75000
tensor_parallel: 2
