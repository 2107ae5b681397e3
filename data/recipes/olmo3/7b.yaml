# OLMo 3 7B, on 5 trillion tokens, as OLMo-core's script has it. WSD stands in for that script's cosine.
model:
  architecture: olmo3
  layers: 32
  hidden: 4096
  heads: 32
  ffn: 11008
  sliding_window: 4096
  context: 8192
  vocab_size: 100278
  rotary_base: 500000
  norm_epsilon: 1.0e-6
optimizer: {lr: 3.0e-4, warmup_steps: 2000, schedule: wsd, min_lr_ratio: 0, decay_embeddings: false}
document_masking: true
z_loss: 1.0e-5
global_batch_size: 512
micro_batch_size: 1
max_steps: 1192000
validation_batches: 1
