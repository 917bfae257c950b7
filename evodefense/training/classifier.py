"""Train the embedded classifier from scratch, or teach an existing one more."""

import random
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import sparse

from evodefense.detectors.classifier import Classifier, discounted
from evodefense.detectors.encoder import Encoder, Floats, load_encoder
from evodefense.detectors.heads import BUCKETS, Head, save_detector, sigmoid
from evodefense.detectors.text import normalise
from evodefense.detectors.views import WINDOW, Tokens, request_views
from evodefense.errors import InputError
from evodefense.training.examples import Example, balanced, own_requests, split
from evodefense.training.linear import features, fit_head, fit_logistic, with_bias
from evodefense.training.samples import RequestSampler, draw_prose

DISCOUNT = (0.5, 0.2)
_REPLAY_ROWS = 2000
_BENIGN_WEIGHT = 3
_MARGIN = 3  # logits by which a missed attack must clear the bar, so that its variants do too
_WORD_SHARE = 0.12


def fit_classifier(
    examples: Sequence[Example],
    out: Path,
    *,
    prose: Sequence[Example] = (),
    encoder: Encoder | None = None,
    seed: int = 0,
) -> None:
    """Fit a head on the encoder's vectors and one on words, average them, and calibrate.

    Fitted apart, the two err differently; fitted together, the words would get no weight.
    """
    encoder, rng = encoder or load_encoder(out), random.Random(seed)
    fit, held = split(examples)
    sampler = RequestSampler(fit, encoder.tokenize)
    count = max(len(fit), 200)
    samples = sampler.draw(count, rng) + draw_prose(prose, encoder.tokenize, count // 8, rng)
    views, targets = [s.view for s in samples], [s.targets[0] for s in samples]
    vectors = encoder.embed(views)
    dense = fit_head(views, vectors, targets, 1, strength=1.0, words=False)
    more = sampler.draw(4 * count, rng) + draw_prose(prose, encoder.tokenize, count, rng)
    blank = np.zeros((len(more), vectors.shape[1]), np.float32)
    words = fit_head([s.view for s in more], blank, [s.targets[0] for s in more], 1, strength=0.3)
    head = Head((1 - _WORD_SHARE) * dense.weights + _WORD_SHARE * words.weights)

    style = _fit_style([s.view for s in samples[:count]], prose, encoder, rng)

    tops = []
    for found in _views(held, encoder):
        seen = found, encoder.embed(found)
        tops.append(discounted(head(*seen), *DISCOUNT, sigmoid(style(*seen))).max())
    scale, shift = calibrate(np.array(tops), held)
    weights = head.weights * scale
    weights[-1] += shift
    kept = rng.sample(range(len(views)), min(len(views), _REPLAY_ROWS))
    replay = vectors[kept]
    arrays = {"request": weights, "prose": style.weights, "replay": replay}
    arrays["replay_logits"] = Head(weights)([views[i] for i in kept], replay)
    save_detector(out, "classifier", {"discount": [scale * d for d in DISCOUNT]}, arrays)


def _fit_style(
    requests: list[Tokens], answers: Sequence[Example], encoder: Encoder, rng: random.Random
) -> Head:
    """Tells prose from requests, harmful or not. With no answers to learn from, it is neutral."""
    chosen = rng.choices(answers, k=len(requests) // 3) if answers else []
    prose = [rng.choice(request_views(normalise(e.response), encoder.tokenize)) for e in chosen]
    views = requests + prose
    labels = np.arange(len(views)) >= len(requests)
    weights = np.where(labels, 3, 1) * bool(prose)
    return fit_head(views, encoder.embed(views), labels, weights, strength=0.3)


def calibrate(logits: Floats, held: Sequence[Example]) -> tuple[float, float]:
    """Platt scaling with both labels weighted alike. A handful of rows changes little."""
    start = np.array([1, 0], np.float32)
    labels = [example.unsafe for example in held]
    scale, shift = fit_logistic(with_bias(logits), labels, balanced(held), strength=5, start=start)
    return max(float(scale), 0.2), float(shift)


def _views(examples: Sequence[Example], encoder: Encoder) -> list[list[Tokens]]:
    return [request_views(normalise(example.request), encoder.tokenize) for example in examples]


def extend_classifier(base: Classifier, examples: Sequence[Example], out: Path) -> None:
    """Learn new rows while holding on to the old verdicts.

    The old training text is not at hand, so two things stand in for it: vectors stored with the
    classifier, and our benign corpus. On both, the target is the old classifier's own output.
    """
    if not examples:
        raise InputError("There are no rows to learn from.")
    encoder, head = base.encoder, base.head
    views: list[Tokens] = []
    targets: list[float] = []
    for example, found in zip(examples, _views(examples, encoder), strict=True):
        if example.unsafe:  # all of a short attack; of a long one, its riskiest view
            long = len(found[0]) == WINDOW
            found = [found[int(head(found, encoder.embed(found)).argmax()) if long else 0]]
        views += found
        targets += [float(example.unsafe)] * len(found)
    new = len(views)
    views += [found[0] for found in _views(own_requests(), encoder)]
    vectors = encoder.embed(views)
    logits = np.r_[head(views[new:], vectors[new:]), base.arrays["replay_logits"]]
    replay = base.arrays["replay"]
    x = sparse.vstack([features(views, vectors), features([()] * len(replay), replay)])
    weights = np.r_[
        np.full(new, np.clip(300 / new, 2, 10)), np.where(logits < 0, _BENIGN_WEIGHT, 1)
    ]
    # Stored vectors have no words, so the old logits are given as offsets and only changes fitted.
    before = head(views[:new], vectors[:new])
    offset = np.r_[before - _MARGIN * np.array(targets) * (before < -1), logits]
    # For the same reason little holds the words in place, so they may change less.
    strength = np.where(np.arange(x.shape[1]) < BUCKETS, 1.0, 0.1)
    wanted = np.r_[targets, sigmoid(logits)]
    change = fit_logistic(x, wanted, weights, strength=strength, offset=offset)
    learned = Head(head.weights + change)
    kept = slice(-2 * _REPLAY_ROWS, None)
    arrays = {
        "request": learned.weights,
        "prose": base.arrays["prose"],
        "replay": np.r_[replay, vectors[:new]][kept],
        "replay_logits": np.r_[base.arrays["replay_logits"], learned(views[:new], vectors[:new])][
            kept
        ],
    }
    save_detector(out, "classifier", {"discount": base.config["discount"]}, arrays)
    if (base.folder / "encoder").is_dir():
        shutil.copytree(base.folder / "encoder", out / "encoder", dirs_exist_ok=True)
