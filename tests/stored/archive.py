"""Finished runs as releases stored them, and the weights that a release got by training them further.

An archive is never made again or edited. Records hold absolute paths, so each is unpacked where it was made.

`python -m tests.stored.archive format-N` stores one plain run with today's code. Any other name stores the
three runs of `CHAINED_FILES`, and `--further` writes the references in `further/` for the archives named.
The archive of release aa3dd7e and all references were made with that release's code, like this:

    mkdir /tmp/release && git archive aa3dd7e | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/stored/archive.py aa3dd7e
    PYTHONPATH=/tmp/release python tests/stored/archive.py --further format-1 format-2 aa3dd7e
"""

import argparse
import fcntl
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir, contextmanager
from pathlib import Path

import yaml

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
_MIXTURE = """data:
  tokenizer: train
  vocab_size: 300
  corpora:
    jobs: {source: /tmp/pretrain-flows-stored-run/jobs.jsonl, weight: 3}
    models: {source: /tmp/pretrain-flows-stored-run/models.jsonl, weight: 1}
"""
CHAINED_FILES = {
    # It loses a node and restarts in place. Only further training reaches its second phase.
    "mixed.yaml": f"""name: mixed
stages: [validate, download, extract, tokenize, train, convert, evaluate]
{_MIXTURE}train:
  model: {{layers: 1, hidden: 8, heads: 2, ffn: 16, context: 32}}
  optimizer: {{schedule: wsd, lr: 0.01, warmup_steps: 2, cooldown_steps: 4}}
  phases:
    - {{from_step: 5, weights: {{jobs: 1, models: 2}}}}
    - {{from_step: 13, weights: {{models: 1}}}}
  max_steps: 12
  checkpoint_every: 8
  snapshot_every: 2
  spares: 1
""",
    "chat.yaml": """name: chat
stages: [download, extract, tokenize, train, convert]
data:
  source: /tmp/pretrain-flows-stored-run/chats.jsonl
  format: chat
  chat_template: "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}\\
    {{ m.content }}{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
train:
  recipe: finetune
  init_from: mixed
  model: {context: 32}
  optimizer: {lr: 0.003, warmup_steps: 1, decay_steps: 15}
  split: [8, 1, 1]
  global_batch_size: 8
  micro_batch_size: 2
  epochs: 1
""",
    "fork.yaml": f"""name: fork
stages: [download, extract, tokenize, train, convert]
{_MIXTURE}train:
  model: {{layers: 1, hidden: 8, heads: 2, ffn: 16, context: 32}}
  optimizer: {{lr: 0.01, warmup_steps: 2, decay_steps: 20}}
  resume_from: mixed@8
  skip_batches: 2
  data_parallel: sharded
  max_steps: 11
""",
    "cluster.yaml": "kind: mock\nnodes: 4\n",
}
NODE_DIES = {"kind": "dies", "node": "node-01", "at_step": 7}
# By archive and run file, the `train` settings with which each run trains further.
FURTHER = {
    ("format-1", "run"): {"max_steps": 24},
    ("format-2", "run"): {"max_steps": 24},
    ("aa3dd7e", "mixed"): {"max_steps": 16},
    ("aa3dd7e", "chat"): {"epochs": 2},
    ("aa3dd7e", "fork"): {"max_steps": 15},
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


@contextmanager
def unpacked(name):
    with in_place() as folder, tarfile.open(HERE / f"{name}.tar.xz") as archive:
        # As `filter="data"`, which Debian 12's Python lacks.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
        yield folder


def pretrain(run, further=None, **cluster):
    """Run the flow on a run file of the unpacked archive, and return what `--json` would print.

    With `further`, the run takes those `train` settings and ends after convert. `cluster` overrides keys of
    the cluster file. Only public names are used, so that this works with the code of any release.
    """
    import flows.pretrain
    from blocks.registered import MockCluster

    settings, keys = (yaml.safe_load((PLACE / f"{name}.yaml").read_text()) for name in (run, "cluster"))
    settings.pop("cluster", None)
    del keys["kind"]
    if further:
        settings["train"] |= further
        settings["stages"] = ["download", "extract", "tokenize", "train", "convert"]
    return flows.pretrain.pretrain(MockCluster(**keys | {"workdir": str(PLACE / "runs")} | cluster), settings)


def reference_path(archive, run):
    """The converted model after further training. Its metadata has train's outputs, as JSON."""
    return HERE / "further" / f"{archive}.{run}.safetensors"


def _write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    # An archive keeps whole seconds, and the time is part of the data's identity.
    os.utime(path, (1_700_000_000, 1_700_000_000))


def _write_inputs(folder):
    from blocks.kinds import parse_cluster
    from blocks.registered import as_block
    from blocks.yaml_file import read_yaml

    for name, text in FILES.items():
        (folder / name).write_text(text)
    chance, words = random.Random(0), ["the", "a", "node", "job", "runs", "waits", "saves", "every", "step"]
    _write_records(
        folder / "text.jsonl", ({"text": " ".join(chance.choices(words, k=60))} for _ in range(150))
    )
    for example in (HERE.parents[1] / "data/examples").glob("*.yaml"):
        shutil.copy(example, folder)
    clusters = (parse_cluster(read_yaml(path), "") for path in sorted(folder.glob("*cluster.yaml")))
    blocks = [as_block(cluster).model_dump(mode="json") for cluster in clusters]
    (folder / "blocks.json").write_text(json.dumps(blocks, indent=1))


def _write_chained_inputs(folder):
    for name, text in CHAINED_FILES.items():
        (folder / name).write_text(text)
    chance = random.Random(0)
    words = {"jobs": "the a node job runs waits saves", "models": "each layer head token learns its weight"}

    def text(corpus, length):
        return " ".join(chance.choices(words[corpus].split(), k=length))

    for corpus in words:
        _write_records(folder / f"{corpus}.jsonl", ({"text": text(corpus, 60)} for _ in range(150)))
    chats = (
        {"prompt": text("jobs", 2), "completion": text("models", chance.randint(1, 5))} for _ in range(50)
    )
    _write_records(folder / "chats.jsonl", chats)


def _pack(folder, name):
    for rebuilt in (".mock", ".code"):
        shutil.rmtree(folder / "runs" / rebuilt)
    with tarfile.open(HERE / f"{name}.tar.xz", "x:xz") as archive:
        archive.add(folder, ".")


def store_plain_run(name):
    with in_place() as folder:
        _write_inputs(folder)
        subprocess.run([sys.executable, "-m", "flows.pretrain", "run.yaml"], cwd=folder, check=True)
        _pack(folder, name)


def store_chained_runs(name, python):
    with in_place() as folder, chdir(folder):
        _write_chained_inputs(folder)
        trained = pretrain("mixed", python=python, faults=[NODE_DIES])["stages"]["train"]
        assert (trained["attempts"], trained["outputs"]["replaced_nodes"]) == (1, [NODE_DIES["node"]])
        pretrain("chat", python=python)
        pretrain("fork", python=python)
        _pack(folder, name)


def store_reference(archive, run, python):
    from safetensors.numpy import load_file, save

    with unpacked(archive):
        stages = pretrain(run, FURTHER[archive, run], python=python)["stages"]
        weights = load_file(Path(stages["convert"]["outputs"]["model_dir"], "model.safetensors"))
    kept = ("steps", "first_loss", "final_loss", "validation_loss", "tokens_by_corpus")
    outputs = {key: value for key, value in stages["train"]["outputs"].items() if key in kept}
    with reference_path(archive, run).open("xb") as file:
        file.write(save(weights, {"outputs": json.dumps(outputs)}))


def main():
    from tests.preloaded.interpreter import preloaded

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--further", action="store_true")
    arguments = parser.parse_args()
    import flows

    print(f"The code is that of {Path(flows.__file__).parents[1]}.")
    with preloaded() as python:
        for name in arguments.names:
            if arguments.further:
                for run in [run for archive, run in FURTHER if archive == name]:
                    store_reference(name, run, python)
            elif name.startswith("format-"):
                store_plain_run(name)
            else:
                store_chained_runs(name, python)


if __name__ == "__main__":
    main()
