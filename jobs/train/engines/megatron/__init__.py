"""Training with Megatron Core. NeMo 2 is built on it, and shares all but `pretrain` and `loop`."""
