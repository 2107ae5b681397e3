# AWS's SageMaker HyperPod guide: a Llama of 180M parameters in NeMo 2, on mock data.
# For a model worth keeping, set data.source to pile, and add evaluate and export to the stages.
name: llama-180m
cluster: hyperpod.cluster.yaml
stages: [provision, validate, download, tokenize, train, convert]
data: {source: synthetic}
train:
  engine: nemo2
  image: nvcr.io/nvidia/nemo:26.02   # any image with nemo-toolkit 2.7
  recipe: llama/180m
  nodes: 2
  micro_batch_size: 4
  gpu_memory_gb: 22   # A10G
  max_steps: 1000
resources: {train: {time_limit: 1h}}
