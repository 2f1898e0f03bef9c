"""Trains extremely randomised trees with scikit-learn, and copies them out as plain data."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor  # type: ignore[import-untyped]

from halfconv.models.forest import LEAF, Tree

TREES = 64


def grow(rows: Sequence[Sequence[float]], targets: Sequence[float], trees: int = TREES) -> tuple[Tree, ...]:
    """With no bootstrap, no limit on depth and every feature at each split. The same data, the same trees."""
    forest = ExtraTreesRegressor(trees, random_state=0).fit(rows, targets)
    plain = []
    for nodes in (estimator.tree_ for estimator in forest.estimators_):  # Each is built depth first.
        leaf = nodes.children_left < 0
        values = np.where(leaf, nodes.value[:, 0, 0], nodes.threshold).tolist()
        plain.append(
            Tree(
                tuple(np.where(leaf, LEAF, nodes.feature).tolist()),
                tuple(float(f"{value:.7g}") for value in values),
                tuple(np.where(leaf, 0, nodes.children_right).tolist()),
            )
        )
    return tuple(plain)
