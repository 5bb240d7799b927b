"""The ground state of an Ising chain, by iTEBD: tensordot and einsum, in turn with LAPACK's SVD."""

import numpy as np

BOND = 96
x, z, one = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1]), np.eye(2)
hamiltonian = -np.kron(z, z) - 0.5 * (np.kron(x, one) + np.kron(one, x))
levels, states = np.linalg.eigh(hamiltonian)
gate = (states * np.exp(-0.01 * levels) @ states.T).reshape(2, 2, 2, 2)

rng = np.random.default_rng(0)
sites, bonds = list(rng.standard_normal((2, BOND, 2, BOND))), list(rng.random((2, BOND)))
for step in range(400):
    a, b = step % 2, 1 - step % 2
    pair = np.einsum("pqst,asb,btc->apqc", gate, sites[a], sites[b], optimize=True)
    weighted = bonds[a][:, None, None, None] * pair
    _, values, right = np.linalg.svd(weighted.reshape(2 * BOND, 2 * BOND))
    norm = np.linalg.norm(values[:BOND])
    sites[b], bonds[b] = right[:BOND].reshape(BOND, 2, BOND), values[:BOND] / norm
    sites[a] = np.tensordot(pair, sites[b], axes=([2, 3], [1, 2])) / norm
bond = hamiltonian.reshape(2, 2, 2, 2)
print(np.einsum("apqc,pqst,astc", weighted, bond, weighted) / np.sum(weighted**2))
