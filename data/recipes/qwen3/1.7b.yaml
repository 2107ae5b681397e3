# Qwen 3 1.7B. Its makers published no rate or batch, so these follow OLMo-core's ladder, as does the length.
model:
  architecture: qwen3
  layers: 28
  hidden: 2048
  heads: 16
  kv_heads: 8
  head_dim: 128
  ffn: 6144
  context: 4096
  vocab_size: 151936
  rotary_base: 1000000
  norm_epsilon: 1.0e-6
  tie_embeddings: true
optimizer: {lr: 1.0e-03, warmup_steps: 670, schedule: wsd, min_lr_ratio: 0}
document_masking: true
z_loss: 1.0e-5
global_batch_size: 512
micro_batch_size: 2
max_steps: 13400
split: [9990, 8, 2]
validate_every: 500
validation_batches: 1
