"""Stiffness matrices of eight-node bricks in linear elasticity, written with einsum."""

import itertools

import numpy as np

corners = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
factors = 1 + corners[None] * corners[:, None] / np.sqrt(3)
slopes = corners * factors.prod(axis=2, keepdims=True) / factors / 8  # point, node, direction
eye = np.eye(3)
elasticity = 1.2 * np.einsum("ij,kl->ijkl", eye, eye)
elasticity += 0.8 * (np.einsum("ik,jl->ijkl", eye, eye) + np.einsum("il,jk->ijkl", eye, eye))

rng = np.random.default_rng(0)
nodes = corners + rng.normal(0, 0.1, (1500, 8, 3))
for _ in range(5):
    jacobians = np.einsum("eni,qnj->eqij", nodes, slopes)
    gradients = np.einsum("qnj,eqji->eqni", slopes, np.linalg.inv(jacobians))
    volumes = np.linalg.det(jacobians)
    stiffness = np.einsum("eqaj,ijkl,eqbl,eq->eaibk", gradients, elasticity, gradients, volumes)
    forces = np.einsum("eaibk,ebk->eai", stiffness, nodes - corners)
    nodes = nodes - 0.05 * forces
print(np.abs(forces).sum(), np.einsum("eaiai->", stiffness))
