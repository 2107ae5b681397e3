# GPT-3, on 315 billion tokens. The torch engine shards it in place of the pipeline.
model:
  architecture: gpt
  layers: 96
  hidden: 12288
  heads: 96
  context: 2048
  dropout: 0.1
  init_std: 0.006
  tie_embeddings: true
optimizer: {lr: 9.0e-5, warmup_steps: 115}
global_batch_size: 2048
micro_batch_size: 1
max_steps: 75000
tensor_parallel: 4
pipeline_parallel: 8
