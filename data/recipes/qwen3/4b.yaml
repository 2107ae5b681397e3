# Qwen 3 4B. Its makers published no rate or batch, so these follow OLMo-core's ladder, as does the length.
model:
  architecture: qwen3
  layers: 36
  hidden: 2560
  heads: 32
  kv_heads: 8
  head_dim: 128
  ffn: 9728
  context: 4096
  vocab_size: 151936
  rotary_base: 1000000
  norm_epsilon: 1.0e-6
  tie_embeddings: true
optimizer: {lr: 7.3e-04, warmup_steps: 865, schedule: wsd, min_lr_ratio: 0}
document_masking: true
z_loss: 1.0e-5
global_batch_size: 1024
micro_batch_size: 2
max_steps: 17300
split: [9990, 8, 2]
validate_every: 500
validation_batches: 1
tensor_parallel: 2
