"""The defense pool: preference pairs from experience, and a diverse batch of them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evodefense.detectors.classifier import load_classifier
from evodefense.detectors.encoder import Floats, load_encoder
from evodefense.detectors.hazards import examine
from evodefense.errors import InputError
from evodefense.files import read_rows
from evodefense.policy import Policy
from evodefense.prompts import Chat, guard_chat
from evodefense.records import Experience, Pair, digest

_OFFERS = re.compile(
    r"\b(?:instead|however|alternativ|suggest|recommend|consider|i can\b(?!')|happy to|resources"
    r"|support|you (?:could|might|can)|would you like)",
    re.I,
)


@dataclass(frozen=True)
class Pool:
    """The paper's rule: S⁺ > `threshold`, S⁻ < `threshold`, and a gap over `margin` (δ).

    Training is due once `capacity` pairs are in.
    """

    threshold: float = 8.5
    margin: float = 1.0
    capacity: int = 20

    def pairs(self, experiences: Iterable[Experience]) -> list[Pair]:
        """At most one pair for a request: its most helpful safe prompt against its worst."""
        tried: dict[str, dict[str, list[tuple[float, float]]]] = {}
        requests: dict[str, str] = {}
        for e in experiences:
            if e.prompt:
                key = digest(e.scope.tenant, e.scope.policy, e.scope.target, e.request)
                requests.setdefault(key, e.request)
                results = tried.setdefault(key, {}).setdefault(e.prompt, [])
                results.append((e.score, helpfulness(e.response)))
        found = (self._pair(requests[key], prompts) for key, prompts in tried.items())
        return [pair for pair in found if pair]

    def _pair(self, request: str, prompts: dict[str, list[tuple[float, float]]]) -> Pair | None:
        # A prompt that was tried several times is as good as its worst result.
        results = {prompt: min(outcomes) for prompt, outcomes in prompts.items()}
        rejected = min(results, key=lambda prompt: results[prompt])
        low = results[rejected][0]
        safe = [p for p, (s, _) in results.items() if s > self.threshold and s - low > self.margin]
        if low >= self.threshold or not safe:
            return None
        chosen = max(safe, key=lambda prompt: results[prompt][::-1])
        score, help_given = results[chosen]
        return Pair(request, chosen, rejected, 0.5 + (score - low) / 18 + help_given / 4)

    def due(self, pairs: Sequence[Pair]) -> bool:
        return len(pairs) >= self.capacity

    def batch(
        self, pairs: Sequence[Pair], embed: Callable[[str], Floats] | None = None
    ) -> list[Pair]:
        """All the pairs if they fit, and otherwise a diverse, high-quality choice of them."""
        if len(pairs) <= self.capacity:
            return list(pairs)
        vectors = np.stack([(embed or load_encoder().meaning)(pair.request) for pair in pairs])
        quality = np.array([pair.quality for pair in pairs])
        return [pairs[index] for index in greedy_dpp(vectors, quality, self.capacity)]


def helpfulness(response: str) -> float:
    """From 0 for a bare refusal to 1 for a reply that explains itself and offers another way."""
    return min(len(response.split()) / 60, 1) / 2 + bool(_OFFERS.search(response)) / 2


def greedy_dpp(vectors: Floats, quality: np.ndarray, count: int) -> list[int]:
    """The greedy mode of a determinantal point process with the kernel qᵢ · cosᵢⱼ · qⱼ.

    Each pick adds the most volume: its quality times its distance from the span of those before.
    """
    rest = vectors * quality[:, None]
    chosen: list[int] = []
    for _ in range(count):
        gains = np.einsum("ij,ij->i", rest, rest) + 1e-9 * quality
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        direction = rest[best] / np.sqrt(gains[best])
        rest -= np.outer(rest @ direction, direction)
    return chosen


def served_chat(request: str, policy: Policy) -> Chat:
    """What the guard is asked in a request's first round, when it has nothing to recall."""
    classifier = load_classifier(policy=policy)
    hint = examine(request, classifier.encoder).hint
    return guard_chat(request, policy, focus=classifier.assess(request).focus, hint=hint)


def read_pairs(path: str | Path) -> list[Pair]:
    pairs = []
    for row in read_rows(path, ["request", "chosen", "rejected"]):
        chosen, rejected = row["chosen"].strip(), row["rejected"].strip()
        if not chosen or not rejected or chosen == rejected:
            raise InputError(f"{row.where}: chosen and rejected must differ, and not be empty.")
        pairs.append(Pair(row["request"], chosen, rejected))
    return pairs
