"""Rows of logits to sample from."""

import numpy as np


def rows(seed, size):
    random = np.random.default_rng(seed)
    # A few tokens lead in every row, as in real text, so that the penalties have something to change.
    favourites = np.zeros(size)
    favourites[random.choice(size, 6)] = 9
    return (favourites + random.normal(0, 2, (12, size))).astype(np.float32)
