"""Forward kinematics of 20,000 poses of a seven-joint arm, with each pose's uncertainty."""

import numpy as np

rng = np.random.default_rng(0)
angles = rng.uniform(-np.pi, np.pi, (7, 20_000))
links = np.tile(np.eye(4), (7, 20_000, 1, 1))
for joint, (link, angle) in enumerate(zip(links, angles, strict=True)):
    i, j = joint % 3, (joint + 1) % 3
    link[:, i, i] = link[:, j, j] = np.cos(angle)
    link[:, j, i], link[:, i, j], link[:, 2, 3] = np.sin(angle), -np.sin(angle), 0.3

base, reach = np.eye(4), 0.0
for _ in range(80):
    base[:3, 3] += 0.01
    pose, covariance = base, np.zeros((3, 3))
    for link in links:
        pose, rotation = pose @ link, link[:, :3, :3]
        covariance = rotation.mT @ covariance @ rotation + np.diag([1e-4, 2e-4, 3e-4])
    reach += np.linalg.norm(pose[:, :3, 3], axis=1).mean()
print(reach, covariance[:, 0, 0].mean())
