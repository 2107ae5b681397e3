# NVIDIA's DGX Cloud guide: a 7B GPT in NeMo 1 on mock data, to measure the time of a step.
name: gpt-7b-improved
cluster: dgx-cloud.cluster.yaml
stages: [validate, download, tokenize, train]
data: {source: synthetic}
train:
  engine: nemo1
  image: nvcr.io/nvidia/nemo:24.09
  recipe: gpt3/7b_improved
  nodes: 4
  max_steps: 2000
  max_time: 90m
  validate_every: 240
resources: {train: {time_limit: 2h}}
