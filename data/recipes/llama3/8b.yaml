# Llama 3 8B, on about 5 trillion tokens. It has 8.03 billion parameters with Llama 3's own tokenizer.
model:
  architecture: llama
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 14336
  context: 8192
  vocab_size: 128256
  init_std: 0.01
  rotary_base: 500000
optimizer: {lr: 3.0e-4, warmup_steps: 2000}
global_batch_size: 512
micro_batch_size: 1
max_steps: 1200000
