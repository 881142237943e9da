"""The mean features of people and of tracks."""

import numpy as np


def unit(features: np.ndarray) -> np.ndarray:
    return (features / np.linalg.norm(features, axis=-1, keepdims=True).clip(1e-12)).astype(np.float32)


def summed_features(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Of each group's features, at unit length. Groups count from 0."""
    sums = np.zeros((groups.max() + 1, features.shape[1]), np.float32)
    np.add.at(sums, groups, unit(features))
    return sums


def mean_features(features: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return unit(summed_features(features, groups))


def evenly_chosen(identities: np.ndarray, most: int) -> np.ndarray:
    """Positions: up to `most` of each identity, spread over its images."""
    groups = np.split(np.argsort(identities, kind="stable"), np.cumsum(np.bincount(identities))[:-1])
    return np.concatenate(
        [own[np.linspace(0, len(own) - 1, min(most, len(own))).round().astype(int)] for own in groups]
    )
