run: {name: gpt3_5b, results_dir: "${base_results_dir}/${.name}", time_limit: "6-00:00:00"}
trainer: {num_nodes: 16, devices: 8, precision: bf16, max_steps: 75000, max_time: "05:23:30:00",
          val_check_interval: 2000, limit_val_batches: 50, gradient_clip_val: 1.0}
exp_manager:
  explicit_log_dir: ${training.run.results_dir}/results
  create_wandb_logger: false
  wandb_logger_kwargs: {project: gpt, name: "${training.run.name}"}
  checkpoint_callback_params: {save_top_k: 10}
model:
  mcore_gpt: true
  micro_batch_size: 4
  global_batch_size: 2048
  tensor_model_parallel_size: 1
  encoder_seq_length: 2048
  num_layers: 24
  hidden_size: 4096
  ffn_hidden_size: ${multiply:4, ${.hidden_size}}
  num_attention_heads: 32
  ub_tp_comm_overlap: false
  tokenizer: {library: megatron, type: GPT2BPETokenizer, vocab_file: "${data_dir}/bpe/vocab.json",
              merge_file: "${data_dir}/bpe/merges.txt"}
  optim:
    name: distributed_fused_adam
    lr: 1.6e-4
    weight_decay: 0.1
    betas: [0.9, 0.95]
    sched: {name: CosineAnnealing, warmup_steps: 115, constant_steps: 12500, min_lr: 1e-5}
  data:
    data_impl: mmap
    splits_string: "99990,8,2"
    data_prefix: [.75, "${data_dir}/part_b_text_document", .25, "${data_dir}/part_a_text_document"]
