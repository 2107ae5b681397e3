# A GPT of 7 billion parameters with SwiGLU and rotary embeddings, on 315 billion tokens.
model:
  architecture: gpt_improved
  layers: 32
  hidden: 4096
  heads: 32
  ffn: 10880
  context: 2048
  init_std: 0.01
optimizer: {lr: 1.0e-4, warmup_steps: 500}
global_batch_size: 512
micro_batch_size: 1
max_steps: 300000
tensor_parallel: 4
