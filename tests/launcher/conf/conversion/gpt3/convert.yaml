run:
  model_train_name: gpt3_5b
  time_limit: "2:00:00"
  nodes: ${divide_ceil:${conversion.model.model_parallel_size}, 8}
model: {model_parallel_size: "${divide_floor:5, 2}", checkpoint_name: latest}
