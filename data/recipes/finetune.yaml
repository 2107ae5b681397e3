# For train.init_from, which gives the model. With train.lora, a run takes ten times this learning rate.
model: {context: 2048}
optimizer: {lr: 2.0e-5, schedule: linear, min_lr_ratio: 0, warmup_steps: 10, weight_decay: 0, beta2: 0.999}
global_batch_size: 32
micro_batch_size: 4
max_steps: 1000
split: [98, 1, 1]
validate_every: 200
validation_batches: 4
