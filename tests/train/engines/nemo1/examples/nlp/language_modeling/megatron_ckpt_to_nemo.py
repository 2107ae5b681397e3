"""Stands in for NeMo 1's conversion script: the same options, and a tar file of the same shape."""

import argparse
import os
import tarfile

parser = argparse.ArgumentParser()
for name in (
    "checkpoint_folder",
    "checkpoint_name",
    "hparams_file",
    "nemo_file_path",
    "model_type",
    "precision",
):
    parser.add_argument(f"--{name}", required=True)
for name in ("gpus_per_node", "tensor_model_parallel_size", "pipeline_model_parallel_size"):
    parser.add_argument(f"--{name}", required=True, type=int)
args = parser.parse_args()

assert int(os.environ["WORLD_SIZE"]) == args.tensor_model_parallel_size * args.pipeline_model_parallel_size
if os.environ["RANK"] == "0":
    with tarfile.open(args.nemo_file_path, "w") as archive:
        archive.add(args.hparams_file, "./model_config.yaml")
        archive.add(os.path.join(args.checkpoint_folder, args.checkpoint_name), "./model_weights")
