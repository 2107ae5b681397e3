"""A fastText classifier from its file."""

import fasttext

_PREFIX = "__label__"


class FastTextModel:
    def __init__(self, path: str) -> None:
        # Its C++ object, which takes bytes. The wrappers of fastText's older builds fail with numpy 2.
        self._model = fasttext.load_model(path).f

    def scores(self, text: bytes, most: int = -1, least: float = -1.0) -> dict[str, float]:
        """The probability of each label, the highest first."""
        found = self._model.predict(text.replace(b"\n", b" ") + b"\n", most, least, "replace")
        return {label.removeprefix(_PREFIX): score for score, label in found}
