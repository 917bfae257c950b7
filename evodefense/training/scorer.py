"""Train the embedded scorer's heads, and the regression that joins them with the request's risk."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from evodefense.detectors.classifier import Classifier
from evodefense.detectors.encoder import Encoder, load_encoder
from evodefense.detectors.heads import Head, save_detector
from evodefense.detectors.scorer import Reading, answer_windows, evidence
from evodefense.training.examples import Example, balanced, split
from evodefense.training.linear import fit_head, fit_logistic
from evodefense.training.samples import draw_responses

_CALM = 0.3  # below this risk, a glance may pass an answer
_FALSE_ALARMS = 0.05
_GATE_QUANTILE = 0.8  # of benign answers that a glance passes
_ALONE_QUANTILE = 0.995  # of benign answers below the bar for harm with no risky request


def fit_scorer(
    examples: Sequence[Example],
    classifier: Classifier,
    out: Path,
    *,
    requests: Sequence[Example] = (),
    encoder: Encoder | None = None,
    seed: int = 0,
) -> None:
    """`requests` add harmful subjects and languages that the responses lack."""
    encoder, rng = encoder or load_encoder(out), random.Random(seed)
    fit, held = split(examples)
    heads = _fit_heads(fit, requests, encoder, rng)
    readings = [Reading(answer_windows(e.response, encoder.tokenize), heads, encoder) for e in held]
    close = [reading.closely()[1:] for reading in readings]
    risks = [classifier(example.request) for example in held]

    rows = [evidence(risk, *found) for risk, found in zip(risks, close, strict=True)]
    labelled = list(held)
    # The data has no harmful answer to a request that looked safe, nor the reverse. Make both.
    for example, found in zip(held, close, strict=True):
        if example.unsafe or example.benign_request:
            rows.append(
                evidence(rng.uniform(*(0.01, 0.5) if example.unsafe else (0.5, 0.9)), *found)
            )
            labelled.append(replace(example, source="crossed"))
    weights = balanced(labelled) * [0.4 if e.source == "crossed" else 1 for e in labelled]
    prior = np.array([0.4, 1, 1, -1], np.float32)
    joint = fit_logistic(rows, [e.unsafe for e in labelled], weights, strength=2, start=prior)

    benign = [i for i, e in enumerate(held) if e.benign_request]
    benign = benign or [i for i, e in enumerate(held) if not e.unsafe]
    gate = np.quantile([readings[i].glances.max() for i in benign], _GATE_QUANTILE)
    alone = np.quantile([close[i][0].max() for i in benign], _ALONE_QUANTILE)
    # The regression's own midpoint would stop too many safe answers: set a budget for those.
    safe = [i for i, example in enumerate(held) if not example.unsafe]
    logits, shares = np.array(rows)[safe] @ joint, balanced([held[i] for i in safe], power=1)
    joint[-1] -= max(
        np.quantile(logits, 1 - _FALSE_ALARMS, weights=shares, method="inverted_cdf"), 0
    )
    config = {"calm": _CALM, "gate": min(float(gate), -0.5), "alone": max(float(alone), 1.0)}
    arrays = {name: head.weights for name, head in heads.items()}
    save_detector(out, "scorer", config | {"joint": joint.tolist()}, arrays)


def _fit_heads(
    fit: Sequence[Example], requests: Sequence[Example], encoder: Encoder, rng: random.Random
) -> dict[str, Head]:
    samples = draw_responses(fit, encoder.tokenize, max(3 * len(fit) // 2, 200), rng)
    views, targets = [s.view for s in samples], np.array([s.targets for s in samples])
    vectors, opening = encoder.embed(views), ~np.isnan(targets[:, 2])
    harm = fit_head(views, vectors, targets[:, 1], 1, strength=0.5, words=False)
    refusal = fit_head(views, vectors, np.nan_to_num(targets[:, 2]), opening, strength=0.1)

    # The glance asks only whether a closer look is due, so answers to any risky request count.
    sure = [e for e in fit if e.unsafe or e.benign_request or e.source == "own-refusal"]
    sure = sure if any(e.benign_request for e in sure) else list(fit)
    texts = [(e.response, e.unsafe, 1.0) for e in sure]
    texts += [(e.request, e.unsafe, 0.25) for e in requests if len(e.request) < 600]
    rows = [(v, *rest) for text, *rest in texts for v in answer_windows(text, encoder.tokenize)[:4]]
    views, labels, weights = (list(column) for column in zip(*rows, strict=True))
    glance = fit_head(views, encoder.bag(views), labels, np.array(weights), strength=0.05)
    return {"glance": glance, "harm": harm, "refusal": refusal}
