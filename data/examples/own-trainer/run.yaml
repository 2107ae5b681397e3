name: own-trainer
train:
  engine: script
  nodes: 2
  max_steps: 100
  hang_timeout: auto
  script:
    run: [train.py, --out, "{checkpoints}", --tokenizer, "{tokenizer}", --steps, "{max_steps}"]
    files: [train.py]
    progress: trainer
