# Qwen 3 30B-A3B, with the rate, batch, length and layout of Megatron-Bridge's recipes. It suits engine: megatron.
model:
  architecture: qwen3
  layers: 48
  hidden: 2048
  heads: 32
  kv_heads: 4
  head_dim: 128
  ffn: 768
  experts: 128
  experts_per_token: 8
  context: 4096
  vocab_size: 151936
  rotary_base: 1000000
  norm_epsilon: 1.0e-6
optimizer: {lr: 3.0e-4, warmup_steps: 500, schedule: wsd, min_lr_ratio: 0}
document_masking: true
z_loss: 1.0e-5
global_batch_size: 512
micro_batch_size: 1
max_steps: 300000
validation_batches: 1
expert_parallel: 8
