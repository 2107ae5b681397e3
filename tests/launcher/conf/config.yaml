# A small stand-in for the launcher's conf/ folder: the same keys and mechanisms, in our own words.
defaults:
  - _self_
  - cluster: bcm
  - data_preparation: gpt3/pile
  - training: gpt3/5b
  - conversion: gpt3/convert
  - peft: null
  - override hydra/job_logging: stdout

stages: [training]
debug: false
cluster_type: bcm
launcher_scripts_path: ???
data_dir: ${launcher_scripts_path}/data
base_results_dir: ${launcher_scripts_path}/results
container: nvcr.io/nvidia/nemo:24.09
container_mounts: [null]
wandb_api_key_file: null
numa_mapping: {enable: true, max_cores: 8}
env_vars: {NCCL_TOPO_FILE: null, NCCL_DEBUG: null, TRANSFORMERS_OFFLINE: 0}
training_config: ${hydra:runtime.choices.training}
