"""Bootstrap a ridge regression of eight targets: Gram matrices, in turn with LAPACK's solver."""

import numpy as np

rng = np.random.default_rng(0)
x = rng.standard_normal((20_000, 400))
y = x @ rng.standard_normal((400, 8)) + rng.standard_normal((20_000, 8))

errors = []
for _ in range(20):
    chosen = rng.integers(len(x), size=len(x))
    sample = x[chosen]
    gram, moments = sample.T @ sample, sample.T @ y[chosen]
    for penalty in np.logspace(-1, 3, 8):
        weights = np.linalg.solve(gram + penalty * np.eye(400), moments)
        errors.append(np.mean((x @ weights - y) ** 2))
print(min(errors), max(errors))
