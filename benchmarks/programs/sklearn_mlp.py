"""Train scikit-learn's multi-layer perceptron."""

import warnings

from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

warnings.simplefilter("ignore", ConvergenceWarning)
x, y = make_classification(10_000, 300, n_informative=40, n_classes=10, random_state=0)
model = MLPClassifier((256, 128), max_iter=15, random_state=0).fit(x, y)
print(model.loss_, model.score(x, y))
