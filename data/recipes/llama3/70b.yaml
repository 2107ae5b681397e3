# Llama 3 70B at its published rate, on about 5 trillion tokens in the batch and layout of Megatron-Bridge's recipe.
model:
  architecture: llama
  layers: 80
  hidden: 8192
  heads: 64
  kv_heads: 8
  ffn: 28672
  context: 8192
  vocab_size: 128256
  init_std: 0.01
  rotary_base: 500000
optimizer: {lr: 1.5e-4, warmup_steps: 2000, schedule: wsd, min_lr_ratio: 0}
document_masking: true
z_loss: 1.0e-5
global_batch_size: 512
micro_batch_size: 1
max_steps: 1168000
validation_batches: 1
tensor_parallel: 4
pipeline_parallel: 4
