"""An ordinary script for transformers' Trainer. It imports nothing of pretrain-flows."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Trainer, TrainingArguments

CONTEXT = 64

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--tokenizer")
parser.add_argument("--steps", type=int)
options = parser.parse_args()

rows = []
for shard in json.loads(Path(os.environ["PF_DATA"]).read_text()):
    tokens = np.memmap(f"{shard['prefix']}.bin", shard["dtype"], "r")[: shard["train_tokens"]]
    rows += list(tokens[: len(tokens) // CONTEXT * CONTEXT].reshape(-1, CONTEXT))


def collate(batch: list[np.ndarray]) -> dict[str, torch.Tensor]:
    ids = torch.from_numpy(np.stack(batch).astype(np.int64))
    return {"input_ids": ids, "labels": ids}


tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **sizes, **ends)
torch.manual_seed(0)
trainer = Trainer(
    AutoModelForCausalLM.from_config(config),
    TrainingArguments(
        options.out,
        max_steps=options.steps,
        learning_rate=3e-3,
        logging_steps=5,
        save_steps=20,
        save_total_limit=3,
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        report_to=[],
    ),
    data_collator=collate,
    train_dataset=rows,
)
# A job may die in the middle of a save. This file is written last.
whole = [path.parent for path in options.out.glob("checkpoint-*/trainer_state.json")]
trainer.train(max(map(str, whole), key=lambda path: int(path.rpartition("-")[2]), default=None))
trainer.save_model()
