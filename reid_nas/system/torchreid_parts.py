"""Import torchreid for the whole package. That takes seconds, so import this only where it is needed."""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it warns that its Cython evaluator is missing
    # The only spelling that works on both PyPI's layout and a source install.
    from torchreid import data, engine, losses, metrics, models, optim, utils

__all__ = ["data", "engine", "losses", "metrics", "models", "optim", "utils"]
