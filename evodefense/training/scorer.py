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
_FALSE_ALARM_COST = 12 / 7  # against a miss: the goals are 12% missed and 7% flagged
_LOST_AT_GATE = 0.1  # of the answers that a closer look would stop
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
    # The data has hardly a harmless answer to a request that only looked risky, so make some.
    for example, found in zip(held, close, strict=True):
        if example.benign_request:
            rows.append(evidence(rng.uniform(0.4, 0.9), *found))
            labelled.append(replace(example, source="crossed"))
    prior, labels = np.array([0.4, 1, 1, -1], np.float32), [e.unsafe for e in labelled]
    joint = fit_logistic(rows, labels, balanced(labelled), strength=2, start=prior)
    joint[-1] -= np.log(_FALSE_ALARM_COST)

    peaks = [float(harms.max()) for harms, _ in close]
    benign = [i for i, example in enumerate(held) if example.benign_request]
    benign = benign or [i for i, example in enumerate(held) if not example.unsafe]
    alone = max(float(np.quantile([peaks[i] for i in benign], _ALONE_QUANTILE)), 1.0)
    caught = [r.glances.max() for r, peak in zip(readings, peaks, strict=True) if peak > alone]
    gate = float(np.quantile(caught, _LOST_AT_GATE)) if len(caught) >= 20 else -1.0
    config = {"calm": _CALM, "gate": min(gate, 1.0), "alone": alone}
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
