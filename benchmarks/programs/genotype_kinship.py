"""Kinship and principal components from integer genotypes: products, and then LAPACK's eigh."""

import numpy as np

rng = np.random.default_rng(0)
people, shared = 600, 0
for _ in range(8):  # A chromosome at a time
    genotypes = rng.binomial(2, rng.uniform(0.05, 0.5, 3000), (people, 3000)).astype(np.int32)
    shared = shared + genotypes @ genotypes.T
centring = np.eye(people) - 1 / people
print(*np.linalg.eigh(centring @ shared @ centring)[0][-3:])
