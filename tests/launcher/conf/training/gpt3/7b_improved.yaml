defaults: [/training/gpt3/5b@_here_, _self_]
run:
  name: gpt_7b_improved
  time_limit: 2:00:00
model: {micro_batch_size: 1, global_batch_size: 512, tensor_model_parallel_size: 4, num_layers: 32,
        ffn_hidden_size: 10880, activation: fast-swiglu, normalization: layernorm1p, bias: false,
        position_embedding_type: rope, rotary_percentage: 0.5, share_embeddings_and_output_weights: false}
