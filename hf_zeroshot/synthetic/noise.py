"""Makes damaged copies of sentences, for denoising."""

import numpy as np

DELETED = 0.1
MASKED = 0.2
SHUFFLE_WINDOW = 3


def damaged(ids: list[int], mask_id: int, generator: np.random.Generator) -> list[int]:
    """Moves tokens by a few places, deletes some and masks some. A run of masks becomes one."""
    order = np.argsort(np.arange(len(ids)) + generator.uniform(0, SHUFFLE_WINDOW, len(ids)))
    kept: list[int] = []
    for position, draw in zip(order.tolist(), generator.random(len(ids)).tolist(), strict=True):
        token = mask_id if draw < DELETED + MASKED else ids[position]
        if draw >= DELETED and not (token == mask_id and kept[-1:] == [mask_id]):
            kept.append(token)
    return kept or [mask_id]
