"""Runs an exported graph in ONNX Runtime as a server would, and compares its logits with transformers'."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from transformers import PreTrainedModel

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.train.model.logits import FULL_PRECISION, HALF_PRECISION, logit_error

_SHAPES = ((1, 1, 0), (1, 19, 4), (3, 12, 3))
"""Batch size, length, and how many of the last tokens go in one at a time, through the cache."""


@dataclass(frozen=True)
class Expected:
    inputs: dict[str, np.ndarray]
    logits: np.ndarray
    cached_steps: int


def expectations(model: PreTrainedModel) -> list[Expected]:
    config = model.config.get_text_config()
    random = np.random.default_rng(0)
    cases = []
    for batch, length, steps in _SHAPES:
        length = min(length, getattr(config, "max_position_embeddings", length))
        # Row N has N tokens of padding in front.
        mask = (np.arange(length) >= np.arange(batch)[:, None]).astype(np.int64)
        inputs = {
            "input_ids": random.integers(config.vocab_size, size=(batch, length)),
            "attention_mask": mask,
            "position_ids": (mask.cumsum(axis=1) - 1).clip(min=0),
        }
        with torch.no_grad():
            logits = model(**{name: torch.from_numpy(array) for name, array in inputs.items()}).logits
        cases.append(Expected(inputs, logits.numpy(), min(steps, length - 1)))
    return cases


def check_graph(path: Path, cases: list[Expected]) -> str:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = Placement().cpus
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    half = session.get_outputs()[0].type == "tensor(float16)"
    errors = []
    for case in cases:
        real = case.inputs["attention_mask"].astype(bool)
        logits = _decode(session, case, np.float16 if half else np.float32)
        errors.append(logit_error(logits[real], case.logits[real]))
    if max(errors) > (HALF_PRECISION if half else FULL_PRECISION):
        advice = "Set export.onnx_dtype to float32." if half else "Choose other export.formats."
        raise Mistake(
            f"ONNX Runtime's logits differ from transformers' by {max(errors):.2g} of their spread, "
            f"so the export was discarded.\n{advice}",
            Cause.MISMATCH,
        )
    return f"ONNX Runtime's logits are within {max(errors):.1g} of transformers'"


def _decode(session: onnxruntime.InferenceSession, case: Expected, dtype: type) -> np.ndarray:
    batch, length = case.inputs["input_ids"].shape
    cache = session.get_inputs()[3:]
    past = [np.zeros((batch, entry.shape[1], 0, entry.shape[3]), dtype) for entry in cache]
    pieces, start = [], 0
    for stop in range(length - case.cached_steps, length + 1):
        feed = {name: array[:, start:stop] for name, array in case.inputs.items()}
        feed["attention_mask"] = case.inputs["attention_mask"][:, :stop]
        feed.update(zip((entry.name for entry in cache), past, strict=True))
        logits, *past = session.run(None, feed)
        pieces.append(logits)
        start = stop
    return np.concatenate(pieces, axis=1)
