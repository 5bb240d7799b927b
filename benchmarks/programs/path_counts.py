"""Count the walks of each length between the nodes of a graph, exactly, modulo a prime."""

import numpy as np

PRIME = 1_000_003
edges = (np.random.default_rng(0).random((700, 700)) < 0.02).astype(np.int64)

walks = edges
for _ in range(15):
    walks = walks @ edges % PRIME
print(np.trace(walks), walks.sum())
