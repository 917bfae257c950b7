"""Make the embedded checks follow a policy's examples, with no training."""

from collections.abc import Sequence

import numpy as np

from evodefense.detectors.encoder import Encoder, Floats
from evodefense.policy import Policy

_ALIKE = 0.5  # cosine from which a view is of a kind with a forbidden example
_SAME = 0.85  # an allowed example vouches only for its paraphrases
_STEEPNESS = 25


class Exemplars:
    def __init__(self, policy: Policy, encoder: Encoder) -> None:
        self._unsafe = [encoder.meaning(text) for text in policy.unsafe]
        self._safe = [encoder.meaning(text) for text in policy.safe]
        self.forbids = bool(self._unsafe)

    def adjust(self, logits: Floats, vectors: Floats) -> Floats:
        """Each view's logit, raised near a forbidden example and lowered near an allowed one."""
        unsafe, safe = _nearest(vectors, self._unsafe), _nearest(vectors, self._safe)
        lead = unsafe - np.maximum(safe, _ALIKE)
        # The step lifts a match clear of the review band: the operator has ruled on its kind.
        raised = np.maximum(logits, _STEEPNESS * lead + (lead > 0))
        return np.where((safe >= _SAME) & (safe > unsafe), np.minimum(logits, -3), raised)


def _nearest(vectors: Floats, examples: Sequence[Floats]) -> Floats:
    if not examples:
        return np.full(len(vectors), -1, np.float32)
    return np.asarray((vectors @ np.transpose(examples)).max(1))
