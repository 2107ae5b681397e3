# The fields of TRL's configs that train.overrides passes on. The others would break resuming, the data or the saves.
dpo: >-
  activation_offloading beta disable_dropout discopop_tau f_alpha_divergence_coef f_divergence_type label_smoothing ld_alpha
  loss_type loss_weights pad_to_multiple_of router_aux_loss_coef use_weighting
reward: >-
  activation_offloading center_rewards_coefficient disable_dropout pad_to_multiple_of
grpo: >-
  beta cache_implementation cast_lm_head_to_fp32 delta disable_dropout entropy_coef epsilon epsilon_high generation_kwargs
  importance_sampling_level loss_type mask_truncated_completions max_completion_length min_p multi_objective_aggregation
  num_generations off_policy_mask_threshold pad_to_multiple_of repetition_penalty reward_weights router_aux_loss_coef
  sapo_temperature_neg sapo_temperature_pos scale_rewards temperature top_entropy_quantile top_k top_p use_bias_correction_kl
  use_vllm vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos vllm_enable_sleep_mode vllm_gpu_memory_utilization
  vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
  vllm_importance_sampling_mode vllm_model_impl vllm_structured_outputs_regex vllm_tensor_parallel_size
# By the setting that decides them.
ours:
  train.optimizer: >-
    learning_rate lr_scheduler_type warmup_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm optim
  train.global_batch_size: gradient_accumulation_steps generation_batch_size steps_per_generation
  train.micro_batch_size: per_device_train_batch_size per_device_eval_batch_size
  train.model.context: max_length vllm_max_model_length
  train.max_steps: max_steps
  train.epochs: num_train_epochs
  train.seed: seed data_seed
  train.precision: bf16 fp16
  train.data_parallel: fsdp fsdp_config deepspeed
  train.activation_checkpointing: gradient_checkpointing activation_checkpointing
  train.checkpoint_every: save_steps save_strategy
  train.validate_every: eval_steps eval_strategy
  train.wandb: report_to
  data.chat_template: chat_template_path
