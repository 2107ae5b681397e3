# Every key is optional, and docs/settings.md lists them all.
# See what would be submitted with: pretrain-flows pretrain run.yaml --dry-run

name: {{ "first-run" if mock else "gpt-126m" }}  # The run's folder. The same name carries on where it stopped.
cluster: cluster.yaml

# Without extract, tokenize reads the archives directly and needs no scratch space.
stages: [provision, validate, download, tokenize, train, convert, evaluate, export]

data:
{% if mock %}
  source: sample  # Or pile, synthetic, a path or glob, https://, s3://, hf://datasets/OWNER/NAME.
  # tokenizer: openai-community/gpt2
{% else %}
  source: pile  # Or sample, synthetic, a path or glob, https://, s3://, hf://datasets/OWNER/NAME.
  shards: 0  # About 11 GB each. The whole Pile is 0-29.
  tokenizer: openai-community/gpt2
{% endif %}
  # curate: {dedup: near, filters: [gopher]}

train:
  recipe: {{ "tiny" if mock else "gpt3/126m" }}
  # model: {layers: 6}  # Overrides the recipe.
  nodes: 2
  max_steps: {{ 100 if mock else 1000 }}  # Raise it later to go on from the last checkpoint.
  # max_time: 10d        # Cools down and ends within this time.
  # spares: 1            # Standby nodes, which take a lost one's place within the job.

export:
  formats: [onnx]  # Also triton and gguf.

# By stage, over the cluster's own.
# resources: {tokenize: {partition: cpu, time_limit: 4h}}

# Where each secret is, never its value: env:NAME, file:PATH or block:NAME.
# secrets: {HF_TOKEN: "env:HF_TOKEN"}

# A Prefect notification block that hears of restarts, failure and completion.
# notify: slack-webhook/training
