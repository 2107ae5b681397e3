"""Run in NeMo's venv: builds the recipe of the job on standard input, and describes what was built."""

import json
import sys

import fiddle

from jobs.contract.engines import Nemo2Job
from jobs.contract.errors import Mistake
from jobs.train.engines.nemo.v2_recipe import make_recipe

SHAPE = """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups seq_length rotary_base
    init_method_std"""

job = Nemo2Job.model_validate_json(sys.stdin.read())
built = fiddle.build(make_recipe(job)).keywords
config, trainer = built["model"].config, built["trainer"]
found = {
    "class": type(config).__name__,
    "shape": [getattr(config, name) for name in SHAPE.split()],
    "world_size": trainer.num_nodes * trainer.num_devices,
    "context_parallel": trainer.strategy.context_parallel_size,
    "async_save": trainer.strategy.async_save,
}
job.assignments["model.config.hiden_dropout"] = 0.1
try:
    make_recipe(job)
except Mistake as error:
    found["misspelt"] = str(error)
print(json.dumps(found))
