"""Architecture search for person re-identification.

The names in `__all__`, here and in `reid_nas.layers`, are the public interface. They load on first
use, so that importing the package does not import torch.
"""

import ast
import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reid_nas.system.errors import InputError, Interrupted, RunError

if TYPE_CHECKING:
    from reid_nas.config_files import describe_config
    from reid_nas.jobs.compare import compare_run
    from reid_nas.jobs.compress import compress
    from reid_nas.jobs.crops import crops
    from reid_nas.jobs.datasets import inspect_data
    from reid_nas.jobs.evaluate import embed, evaluate
    from reid_nas.jobs.export import export_model
    from reid_nas.jobs.resolve import build_supernet
    from reid_nas.jobs.run import run, search, train
    from reid_nas.jobs.runs import derive, front, tabulate_runs, write_report
    from reid_nas.jobs.sites import adapt, link, query
    from reid_nas.models.operations import register_operation
    from reid_nas.retrieval.embedder import Embedder, load_network
    from reid_nas.training.engine import ImageSoftmaxNASEngine

__version__ = "0.1.0"

# Our users handle pictures of people. ONNX Runtime reads this once, as it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Embedder",
    "ImageSoftmaxNASEngine",
    "InputError",
    "Interrupted",
    "RunError",
    "adapt",
    "build_supernet",
    "compare_run",
    "compress",
    "crops",
    "derive",
    "describe_config",
    "embed",
    "evaluate",
    "export_model",
    "front",
    "inspect_data",
    "link",
    "load_network",
    "query",
    "register_operation",
    "run",
    "search",
    "tabulate_runs",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Carry out the import that stands above for type checkers, so that no table need repeat it."""
    if name in __all__:
        for node in ast.walk(ast.parse(Path(__file__).read_bytes())):
            if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
                return globals().setdefault(name, getattr(import_module(str(node.module)), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
