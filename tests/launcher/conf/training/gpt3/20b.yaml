defaults: [/training/gpt3/5b@_here_, _self_]
run: {name: gpt3_20b, time_limit: "7-00:00:00"}
trainer: {num_nodes: 64}
model: {micro_batch_size: 2, tensor_model_parallel_size: 2, num_layers: 44, hidden_size: 6144,
        num_attention_heads: 48, sequence_parallel: true, ub_tp_comm_overlap: true}
