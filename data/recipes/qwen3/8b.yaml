# Qwen 3 8B. Its makers published no rate or batch, so these follow OLMo-core's ladder, as does the length.
model:
  architecture: qwen3
  layers: 36
  hidden: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  ffn: 12288
  context: 4096
  vocab_size: 151936
  rotary_base: 1000000
  norm_epsilon: 1.0e-6
optimizer: {lr: 5.9e-04, warmup_steps: 1655, schedule: wsd, min_lr_ratio: 0}
document_masking: true
z_loss: 1.0e-5
global_batch_size: 1024
micro_batch_size: 1
max_steps: 33100
split: [9990, 8, 2]
validate_every: 500
validation_batches: 1
tensor_parallel: 4
