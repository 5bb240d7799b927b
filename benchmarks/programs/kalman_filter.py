"""Track a point in the plane: a dozen products of tiny matrices for each measurement."""

import numpy as np

rng = np.random.default_rng(0)
step = np.eye(4) + 0.1 * np.eye(4, k=2)
observe, process_noise, sensor_noise = np.eye(2, 4), 0.01 * np.eye(4), 0.5 * np.eye(2)
measurements = np.cumsum(rng.normal(0.1, 0.3, (150_000, 2)), axis=0)

state, covariance = np.zeros(4), np.eye(4)
for measured in measurements:
    state = step @ state
    covariance = step @ covariance @ step.T + process_noise
    spread = observe @ covariance @ observe.T + sensor_noise
    gain = covariance @ observe.T @ np.linalg.inv(spread)
    state = state + np.dot(gain, measured - np.dot(observe, state))
    covariance = (np.eye(4) - gain @ observe) @ covariance
print(*state)
