# AWS's ParallelCluster guide: GPT-3 20B in NeMo 1 on the Pile, and then a .nemo file.
# For a Hugging Face model, evaluation and export, use the megatron or the torch engine.
name: gpt3-20b
cluster: parallelcluster.cluster.yaml
stages: [provision, validate, download, tokenize, train, convert]
data: {source: pile, shards: 0-1}   # all 30 shards need a larger file system
train:
  engine: nemo1
  image: nvcr.io/nvidia/nemo:24.09
  recipe: gpt3/20b
  nodes: 2
  tensor_parallel: 8   # the recipe's 2 suits 64 nodes
  max_steps: 100
  validate_every: 50
  keep_checkpoints: 2
