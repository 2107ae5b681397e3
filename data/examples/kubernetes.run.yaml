# Run:ai's Kubernetes guide: GPT-3 5B in NeMo 1 on the Pile's first shard, with 32 GPUs.
name: gpt3-5b
cluster: kubernetes.cluster.yaml
stages: [validate, download, tokenize, train]
data: {source: pile, shards: 0}
train:
  engine: nemo1
  image: nvcr.io/nvidia/nemo:24.09
  recipe: gpt3/5b
  nodes: 4
  tensor_parallel: 2
  max_steps: 200
  validate_every: 200
