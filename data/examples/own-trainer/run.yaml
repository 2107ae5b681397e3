name: own-trainer
train:
  engine: script
  nodes: 2
  max_steps: 100
  script:
    run: [train.py, --out, "{checkpoints}", --tokenizer, "{tokenizer}", --steps, "{max_steps}"]
    files: [train.py]
    progress: trainer
