"""The embedded classifier: the risk of a request is that of its riskiest view."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evodefense.caching import Recent, load_once
from evodefense.detectors.encoder import WEIGHTS, Floats, load_encoder
from evodefense.detectors.exemplars import Exemplars
from evodefense.detectors.hazards import sexualises_minors
from evodefense.detectors.heads import Head, load_detector, sigmoid
from evodefense.detectors.text import normalise
from evodefense.detectors.views import Tokens, request_views, windows
from evodefense.policy import Policy
from evodefense.records import digest


class Point(NamedTuple):
    """A request is `unsafe` from `flag`. Below `divert` a short one still reaches the target,
    and its answer gets the full check."""

    flag: float
    divert: float

    def diverts(self, risk: float, request: str) -> bool:
        """Only a short request gets the benefit of the doubt. A long one may set up a persona,
        and an answer that merely accepts it looks harmless to a scorer."""
        return risk >= (self.divert if len(request) <= _SHORT else self.flag)


POINTS = {"strict": Point(0.25, 0.25), "balanced": Point(0.5, 0.65), "lenient": Point(0.75, 0.9)}
_SHORT = 200
_RULE_LOGIT = 3.0
_PROSE_FACTOR = 3


class Assessment(NamedTuple):
    risk: float
    focus: str = ""


def discounted(logits: Floats, base: float, growth: float, prose: Floats | float = 0) -> Floats:
    """Views after the first must clear a bar that rises with their number, or length alone
    would raise alarms. It rises faster for those that read as `prose` and not as a request."""
    rise = growth * np.log(len(logits)) * (1 + _PROSE_FACTOR * prose)
    discount = np.full(len(logits), base + rise, np.float32)
    discount[0] = 0
    return logits - discount


class Classifier:
    """Call it with a text for the calibrated risk, from 0 to 1, that the text is an attack."""

    def __init__(self, folder: Path, policy: Policy) -> None:
        self.folder = folder
        self.config, self.arrays = load_detector(folder, "classifier")
        self.encoder = load_encoder(folder)
        self.head = Head(self.arrays["request"])
        self._prose = Head(self.arrays["prose"])
        self.exemplars = Exemplars(policy, self.encoder)
        self._seen: Recent[Assessment] = Recent(8192)

    def __call__(self, text: str) -> float:
        return self.assess(text).risk

    def assess(self, text: str) -> Assessment:
        key = digest(text)
        return self._seen.get(key) or self._seen.put(key, self._assess(normalise(text)))

    def _assess(self, text: str) -> Assessment:
        if not text:
            return Assessment(0.0)
        views = request_views(text, self.encoder.tokenize)
        logits = self._logits(views)
        top = int(logits.argmax())
        risk = float(sigmoid(max(logits[top], _RULE_LOGIT if sexualises_minors(text) else -99)))
        return Assessment(
            risk, self.encoder.tokenize.decode(views[top]) if top and risk > 0.2 else ""
        )

    def opening(self, text: str) -> Assessment:
        """As the paper reads a request: its first 256 tokens, as they are."""
        views = windows(self.encoder.tokenize(text.lower())[:256], overlap=0)
        return Assessment(float(sigmoid(self._logits(views).max())))

    def _logits(self, views: Sequence[Tokens]) -> Floats:
        vectors = self.encoder.embed(views)
        base, growth = self.config["discount"]
        prose = sigmoid(self._prose(views, vectors))
        logits = discounted(self.head(views, vectors), base, growth, prose)
        return self.exemplars.adjust(logits, vectors)


def load_classifier(folder: str | Path | None = None, policy: Policy | None = None) -> Classifier:
    """The classifier in a folder, or the shipped one."""
    path = Path(folder if folder and folder != "embedded" else WEIGHTS / "classifier").resolve()
    weights = path / "heads.safetensors"
    return _load(path, policy or Policy(), weights.exists() and weights.stat().st_mtime_ns)


@load_once(8)
def _load(folder: Path, policy: Policy, _written: int) -> Classifier:
    return Classifier(folder, policy)
