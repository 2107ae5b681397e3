"""Prints what the transformers on the path makes of each folder: ids, logits and stop tokens."""

import json
import sys

import torch
import transformers

TEXT = " Rope, 12345 parsers;\n\n  über 犬! Each of them takes its arguments<|endoftext|>"


def reading(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    ids = tokenizer.encode(TEXT)
    with torch.no_grad():
        logits = model(torch.tensor([ids[:48]])).logits[0, :, :40].tolist()
    chat = [{"role": "user", "content": "Hi"}]
    return {
        "ids": ids,
        "logits": logits,
        "unloaded": sorted([*report["missing_keys"], *report["unexpected_keys"]]),
        "stops": model.generation_config.eos_token_id,
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(chat, return_dict=False),
    }


if __name__ == "__main__":
    print(json.dumps([transformers.__version__, *map(reading, sys.argv[1:])]))
