"""Logistic regression for the detectors' heads, able to continue from earlier weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse

from evodefense.detectors.encoder import Floats
from evodefense.detectors.heads import BUCKETS, Head, buckets, sigmoid
from evodefense.detectors.views import Tokens


def features(views: Sequence[Tokens], vectors: Floats) -> Any:
    """The sparse matrix whose product with a head's weights is that head's logits."""
    hits = [buckets(view) for view in views]
    sizes = np.array([len(row) for row in hits])
    values = np.repeat(1 / np.sqrt(np.maximum(sizes, 1)), sizes)
    words = sparse.csr_array(
        (values, np.concatenate(hits), np.r_[0, sizes.cumsum()]), shape=(len(views), BUCKETS)
    )
    return sparse.hstack([words, vectors, np.ones((len(views), 1))], format="csr")


def fit_logistic(
    x: Any,
    targets: Any,
    weights: Any,
    *,
    strength: Any,
    start: Floats | None = None,
    offset: Any = 0,
) -> Floats:
    """Minimise the weighted log loss, pulled by `strength` towards `start` (or towards zero)."""
    x = sparse.csr_array(x if sparse.issparse(x) else np.array(x, float))
    result = np.zeros(x.shape[1], np.float32) if start is None else start.copy()
    offset, used = offset + x @ result, np.unique(x.indices)
    strength = np.broadcast_to(strength, x.shape[1])[used]
    x, targets = x[:, used], np.asarray(targets, float)

    def loss(change: Any) -> tuple[float, Any]:
        logits = offset + x @ change
        value = np.sum(weights * (np.logaddexp(0, logits) - targets * logits))
        gradient = x.T @ (weights * (sigmoid(logits) - targets))
        return value + np.sum(strength * change**2) / 2, gradient + strength * change

    found = optimize.minimize(
        loss, np.zeros(len(used)), jac=True, method="L-BFGS-B", options={"maxiter": 150}
    )
    result[used] += found.x
    return result


def fit_head(
    views: Sequence[Tokens],
    vectors: Floats,
    targets: Any,
    weights: Any,
    *,
    strength: float,
    words: bool = True,
) -> Head:
    x = features(views if words else [()] * len(views), vectors)
    return Head(fit_logistic(x, targets, weights, strength=strength))


def with_bias(*columns: Any) -> Any:
    return np.column_stack([*columns, np.ones(len(columns[0]))])
