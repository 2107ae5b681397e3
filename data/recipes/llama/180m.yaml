# The small Llama of the SageMaker HyperPod sample.
model:
  architecture: llama
  layers: 12
  hidden: 768
  heads: 16
  kv_heads: 8
  ffn: 2688
  context: 1024
  init_std: 0.023
  rotary_base: 500000
optimizer: {lr: 3.0e-4, warmup_steps: 100}
global_batch_size: 512
micro_batch_size: 32
max_steps: 1000
split: [990, 8, 2]
validate_every: 100
