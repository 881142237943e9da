"""One pass through a module, recorded as calls of torch's own layers and functions."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from reid_nas.preprocessing import Size

BATCH = 1009
"""A prime, so that a multiple of it among a call's arguments stands for the batch size."""
_LAYERS: dict[Any, type[nn.Module]] = {F.conv2d: nn.Conv2d, F.batch_norm: nn.BatchNorm2d}


@dataclass(eq=False)
class Value:
    """A tensor that the pass computed. Weights and constants stay tensors."""

    shape: torch.Size


@dataclass(frozen=True)
class Step:
    target: Any
    """A function, or a module that is one of torch's layers."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]
    is_tuple: bool = False
    callers: tuple[tuple[nn.Module, int], ...] = ()
    """The modules that were running, outermost first, each with a number that tells its calls apart."""

    def reads(self, kind: type) -> list[Any]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, kind)]


def _is_layer(module: nn.Module) -> bool:
    is_torchs = type(module).__module__.startswith("torch.nn.modules")
    return is_torchs and not any(module.children()) and not isinstance(module, nn.Identity | nn.Sequential)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.values: dict[Tensor, Value] = {}
        self._callers: list[tuple[nn.Module, int]] = []

    def enter(self, module: nn.Module, _: object) -> None:
        self._callers.append((module, len(self.steps)))

    def leave(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        self._callers.pop()
        if _is_layer(module):
            self._record(module, args, {}, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        module = self._callers[-1][0] if self._callers else None
        is_idle = func in (Tensor.to, Tensor.float, Tensor.type_as) and result is args[0]
        if module is None or _is_layer(module) or is_idle:
            return result
        if isinstance(module, _LAYERS.get(func, ())) and any(
            one is module.weight for one in (*args, *kwargs.values())
        ):
            self._record(module, args[:1], {}, result)  # a subclass does what its base would
        else:
            self._record(func, args, kwargs, args[0] if func is Tensor.__setitem__ else result)
        return result

    def _record(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        if results := [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]:
            args, kwargs = tree_map_only(Tensor, lambda one: self.values.get(one, one), (args, kwargs))
            outputs, is_tuple = [Value(one.shape) for one in results], not isinstance(result, Tensor)
            self.values.update(zip(results, outputs, strict=True))
            self.steps.append(Step(target, args, kwargs, outputs, is_tuple, tuple(self._callers)))


def trace(module: nn.Module, size: Size) -> tuple[list[Step], Value]:
    """Return the steps that lead to the features, and those. It computes nothing, but leaves hooks behind."""
    recorder = _Recorder()
    for part in module.modules():
        part.register_forward_pre_hook(recorder.enter)
        part.register_forward_hook(recorder.leave)
    with FakeTensorMode(allow_non_fake_inputs=True):
        images = torch.zeros(BATCH, 3, *size)
        recorder.values[images] = Value(images.shape)
        with recorder:
            features = recorder.values[module(images)]
    needed, steps = {features}, list[Step]()
    for step in reversed(recorder.steps):
        name = getattr(step.target, "__name__", "")
        changes_a_view = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if changes_a_view or needed.intersection(step.outputs):
            needed.update(step.reads(Value))
            steps.insert(0, step)
    return _without_open_modules(steps), features


def _without_open_modules(steps: list[Step]) -> list[Step]:
    """Dissolve each module whose weights are also used outside it, so that they stay shared."""
    users: dict[object, list[set[nn.Module]]] = {}
    for step in steps:
        weights = step.target.parameters() if isinstance(step.target, nn.Module) else step.reads(nn.Parameter)
        for weight in weights:
            users.setdefault(weight, []).append({module for module, _ in step.callers})
    opened = {module for each in users.values() for module in set.union(*each) - set.intersection(*each)}
    return [replace(step, callers=tuple(c for c in step.callers if c[0] not in opened)) for step in steps]
