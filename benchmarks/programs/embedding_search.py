"""Find the nearest of 100,000 embeddings that are stored in float16, for batches of queries."""

import numpy as np

rng = np.random.default_rng(0)
embeddings = (rng.random((100_000, 128), np.float32) - 0.5).astype(np.float16)

scores = []
for _ in range(10):
    queries = (rng.random((8, 128), np.float32) - 0.5).astype(np.float16)
    scores.append((queries @ embeddings.T).max(axis=1))
print(np.mean(scores, dtype=np.float64))
