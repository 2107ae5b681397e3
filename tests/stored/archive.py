"""Finished runs as releases stored them. `python -m tests.stored.archive NAME` adds today's.

An archive is never made again or edited. Records hold absolute paths, so each is unpacked where it was made.
"""

import fcntl
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
PLACE = Path("/tmp/pretrain-flows-stored-run")
FILES = {
    "run.yaml": """name: stored
cluster: cluster.yaml
data: {source: /tmp/pretrain-flows-stored-run/text.jsonl, tokenizer: train, vocab_size: 300}
train:
  model: {layers: 1, hidden: 16, heads: 2, ffn: 32, context: 32}
  max_steps: 20
  checkpoint_every: 20
resources: {tokenize: {time_limit: 1:00:00}}
""",
    "cluster.yaml": "kind: mock\nnodes: 4\nfaults: [{node: node-03, kind: gpu_memory}]\n",
}


@contextmanager
def in_place():
    descriptor = os.open(PLACE.parent, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        shutil.rmtree(PLACE, ignore_errors=True)
        PLACE.mkdir()
        yield PLACE
    finally:
        shutil.rmtree(PLACE)
        os.close(descriptor)


def _write_inputs(folder):
    from blocks.kinds import parse_cluster
    from blocks.registered import as_block
    from blocks.yaml_file import read_yaml

    for name, text in FILES.items():
        (folder / name).write_text(text)
    chance, words = random.Random(0), ["the", "a", "node", "job", "runs", "waits", "saves", "every", "step"]
    lines = (json.dumps({"text": " ".join(chance.choices(words, k=60))}) + "\n" for _ in range(150))
    (folder / "text.jsonl").write_text("".join(lines))
    # An archive keeps whole seconds, and the time is part of the data's identity.
    os.utime(folder / "text.jsonl", (1_700_000_000, 1_700_000_000))
    for example in (HERE.parents[1] / "data/examples").glob("*.yaml"):
        shutil.copy(example, folder)
    clusters = (parse_cluster(read_yaml(path), "") for path in sorted(folder.glob("*cluster.yaml")))
    blocks = [as_block(cluster).model_dump(mode="json") for cluster in clusters]
    (folder / "blocks.json").write_text(json.dumps(blocks, indent=1))


def store(name):
    with in_place() as folder:
        _write_inputs(folder)
        subprocess.run([sys.executable, "-m", "flows.pretrain", "run.yaml"], cwd=folder, check=True)
        for rebuilt in (".mock", ".code"):
            shutil.rmtree(folder / "runs" / rebuilt)
        with tarfile.open(HERE / f"{name}.tar.xz", "x:xz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    store(sys.argv[1])
