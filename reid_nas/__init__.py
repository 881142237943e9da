"""Architecture search for person re-identification.

The names in `__all__`, here and in `reid_nas.layers`, are the public interface. They load on first
use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reid_nas.errors import InputError, Interrupted, RunError

if TYPE_CHECKING:
    from reid_nas.api import compare_run, evaluate, export_model, run, search, train, write_report
    from reid_nas.model.operations import register_operation
    from reid_nas.retrieval.embedder import Embedder, load_network
    from reid_nas.training.engine import ImageSoftmaxNASEngine

__version__ = "0.1.0"

__all__ = [
    "Embedder",
    "ImageSoftmaxNASEngine",
    "InputError",
    "Interrupted",
    "RunError",
    "compare_run",
    "evaluate",
    "export_model",
    "load_network",
    "register_operation",
    "run",
    "search",
    "train",
    "write_report",
]

_HOMES = {
    "Embedder": "retrieval.embedder",
    "ImageSoftmaxNASEngine": "training.engine",
    "load_network": "retrieval.embedder",
    "register_operation": "model.operations",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
