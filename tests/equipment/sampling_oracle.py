"""What a sampler must draw, worked out in NumPy from the definition, and a test of draws against it."""

import numpy as np
from scipy import stats

FALSE_ALARM_RATE = 1e-6


def nucleus(weights, mass):
    """Which entries have less than `mass` in the entries strictly larger than they."""
    ascending = np.sort(weights)
    mass_from = np.append(np.cumsum(ascending[::-1])[::-1], 0)
    return mass_from[np.searchsorted(ascending, weights, side="right")] < mass


def kept_distribution(row, top_p=1.0, top_k=0, order="joint", min_p=0.0):
    weights = np.where(row > 0, row, 0).astype(np.float64)
    weights *= weights >= min_p * weights.max()
    mass = weights.sum()
    if top_k == 1:
        weights *= np.arange(len(row)) == weights.argmax()
    elif 0 < top_k < len(row):
        weights *= weights >= np.sort(weights)[-top_k]
    if top_p < 1:
        weights *= nucleus(weights, top_p * (weights.sum() if order == "top_k_first" else mass))
    return weights / weights.sum()


def clear_top_p(row, near):
    """A top_p close to `near`, midway between two running sums so that rounding cannot decide what is kept."""
    values, counts = np.unique(row.astype(np.float64), return_counts=True)
    running = np.append(0, np.cumsum((values * counts)[::-1])) / (values * counts).sum()
    crossing = np.searchsorted(running, near)
    return float(running[crossing - 1 : crossing + 1].mean())


def softmax(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True)).astype(np.float32)


def assert_follows(ids, distribution):
    counts = np.bincount(ids.ravel(), minlength=len(distribution))
    expected = distribution * ids.size
    assert len(counts) == len(distribution), "drew outside the row"
    assert not counts[distribution == 0].any(), "drew outside the kept set"
    assert counts[expected >= 30].all(), "never drew a likely token"
    # Rare tokens are pooled with their neighbours, so that a bias along the row shows too.
    rare = expected < 5
    pools = (np.cumsum(expected * rare) // 50).clip(max=max(expected[rare].sum() // 50 - 1, 0)).astype(int)
    counts, expected = (np.append(x[~rare], np.bincount(pools[rare], x[rare])) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    if len(expected) > 1:
        chi_square = ((counts - expected) ** 2 / expected).sum()
        assert chi_square < stats.chi2.isf(FALSE_ALARM_RATE, len(expected) - 1), "drew with the wrong frequencies"
