"""The three kinds of classifier, each as a function from texts to scores. A higher score is better."""

import math
from collections.abc import Callable, Collection

import numpy as np

from jobs.contract.errors import Mistake
from jobs.contract.quality import Classifier
from jobs.data.curation.quality.linear import features_of, scores_of

Scorer = Callable[[list[bytes]], np.ndarray]

_KEY = "data.curate.quality"
_GOOD_LABELS = ("hq", "high", "high_quality", "good")
_MOST_TOKENS, _BYTES_A_TOKEN, _TEXTS_AT_ONCE = 512, 16, 32
_LEAST_PROBABILITY = 1e-9


def scorer_of(classifier: Classifier, label: str) -> Scorer:
    if classifier.kind == "trained":
        weights = np.fromfile(classifier.path, "<f4")
        return lambda texts: scores_of(weights, features_of(texts))
    return (_fasttext if classifier.kind == "fasttext" else _transformers)(classifier.path, label)


def _good_label(labels: Collection[str], given: str) -> str:
    """Taking the wrong one would keep the worst documents, so it is never guessed from its place."""
    wanted = [given.removeprefix("__label__").lower()] if given else _GOOD_LABELS
    if len(found := [label for label in labels if label.lower() in wanted]) != 1:
        raise Mistake(
            f"Set {_KEY}.label to the model's label for good text: {', '.join(sorted(labels)[:20])}."
        )
    return found[0]


def _fasttext(path: str, label: str) -> Scorer:
    from jobs.data.curation.fasttext_model import FastTextModel

    try:
        model = FastTextModel(path)
        good = _good_label(model.scores(b"the"), label)
    except ValueError as error:
        raise Mistake(f"{_KEY}.model: {path} is no fastText classifier ({error}).") from error

    def log_odds(text: bytes) -> float:
        scores = model.scores(text)
        own = scores.pop(good, 0)
        return math.log((own + _LEAST_PROBABILITY) / (sum(scores.values()) + _LEAST_PROBABILITY))

    return lambda texts: np.array(list(map(log_odds, texts)))


def _transformers(folder: str, label: str) -> Scorer:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device, tokenizer = (
        "cuda" if torch.cuda.is_available() else "cpu",
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    # transformers gives any other model a random head, and only warns.
    if report["missing_keys"]:
        raise Mistake(f"{_KEY}.model is no trained classifier: it lacks {min(report['missing_keys'])}.")
    model, labels = model.to(device).eval(), {name: number for number, name in model.config.id2label.items()}
    good = labels[_good_label(labels, label)] if len(labels) > 1 else 0
    longest = min(_MOST_TOKENS, tokenizer.model_max_length)
    # The scores' cut falls between close values, which bfloat16's eight bits would tie.
    torch.backends.cuda.matmul.allow_tf32 = True

    @torch.inference_mode()
    def score(texts: list[bytes]) -> np.ndarray:
        heads = [text[: _BYTES_A_TOKEN * longest].decode(errors="ignore") for text in texts]
        order, scores = np.argsort([len(each) for each in heads]), np.zeros(len(texts))
        for some in np.split(order, range(_TEXTS_AT_ONCE, len(order), _TEXTS_AT_ONCE)):
            batch = tokenizer([heads[n] for n in some], padding=True, truncation=True, max_length=longest)
            logits = model(**batch.convert_to_tensors("pt").to(device)).logits
            others = logits[:, torch.arange(len(labels)) != good].logsumexp(1) if len(labels) > 1 else 0
            scores[some] = (logits[:, good] - others).cpu().numpy()
        return scores

    return score
