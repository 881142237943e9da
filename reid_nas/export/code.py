"""Write a network as Python code that needs only torch.

One forward pass is recorded as calls of torch's own layers and functions. Each module that ran in it then
becomes a class.
"""

import copy
import inspect
import itertools
import keyword
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves, tree_map_only

from reid_nas.models.cost import with_fixed_shapes
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size

_BATCH = 1009
"""The traced batch size. It is a prime, so any multiple of it in a call must come from the batch size."""
_LAYER_OF_FUNCTION: dict[Any, type[nn.Module]] = {F.conv2d: nn.Conv2d, F.batch_norm: nn.BatchNorm2d}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "__eq__": "==", "__pow__": "**"}
_FILE = '''"""A person re-identification network, written by reid-nas. `load()` returns it with its weights.

It takes RGB crops [N, 3, {height}, {width}] in [0, 1], minus {mean} and divided by
{std}, and gives features [N, {dim}] to compare by cosine. The code holds for that size only.
To train it, call `.train()` and put a classifier or a loss on the features.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


class Block(nn.Module):
    """A module that is given its parts by name."""

    def __init__(self, /, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


{classes}


def load():
    """Return the trained network, on the CPU and in evaluation mode."""
    network = {network}
    network.load_state_dict(load_file(Path(__file__).with_suffix(".safetensors")))
    return network.eval()
'''


@dataclass(eq=False)
class _Value:
    """Stands for a tensor that the pass computed. Weights and constants are recorded as real tensors."""

    shape: torch.Size


@dataclass(frozen=True)
class _Step:
    """Records one call of a function or a layer."""

    target: Any
    """A function, or a module that is one of torch's layers."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[_Value]
    is_tuple: bool = False
    callers: tuple[tuple[nn.Module, int], ...] = ()
    """The modules that were running, outermost first, each with a number that tells its calls apart."""

    def reads(self, kind: type) -> list[Any]:
        """Return the arguments of this type, however deeply they are nested."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, kind)]


def _is_layer(module: nn.Module) -> bool:
    """Say whether the module is one of torch's own layers, which the code calls without looking inside."""
    is_from_torch = type(module).__module__.startswith("torch.nn.modules")
    return (
        is_from_torch and not any(module.children()) and not isinstance(module, nn.Identity | nn.Sequential)
    )


class _Recorder(TorchFunctionMode):
    """Records the steps of a forward pass. `enter` and `leave` must be hooked to every module."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.values: dict[Tensor, _Value] = {}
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
        is_no_op = func in (Tensor.to, Tensor.float, Tensor.type_as) and result is args[0]
        if module is None or _is_layer(module) or is_no_op:
            return result
        is_its_function = isinstance(module, _LAYER_OF_FUNCTION.get(func, ()))
        if is_its_function and any(one is module.weight for one in (*args, *kwargs.values())):
            self._record(module, args[:1], {}, result)  # a subclass of a layer is written as that layer
        else:
            self._record(func, args, kwargs, args[0] if func is Tensor.__setitem__ else result)
        return result

    def _record(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        if results := [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]:
            args, kwargs = tree_map_only(Tensor, lambda one: self.values.get(one, one), (args, kwargs))
            outputs, is_tuple = [_Value(one.shape) for one in results], not isinstance(result, Tensor)
            self.values.update(zip(results, outputs, strict=True))
            self.steps.append(_Step(target, args, kwargs, outputs, is_tuple, tuple(self._callers)))


def _trace(module: nn.Module, size: Size) -> tuple[list[_Step], _Value]:
    """Return the steps that the features depend on, and the features' value.

    The pass runs on fake tensors, so it computes nothing. It leaves hooks on the module.
    """
    recorder = _Recorder()
    for part in module.modules():
        part.register_forward_pre_hook(recorder.enter)
        part.register_forward_hook(recorder.leave)
    with FakeTensorMode(allow_non_fake_inputs=True):
        images = torch.zeros(_BATCH, 3, *size)
        recorder.values[images] = _Value(images.shape)
        with recorder:
            features = recorder.values[module(images)]
    needed, steps = {features}, list[_Step]()
    for step in reversed(recorder.steps):
        name = getattr(step.target, "__name__", "")
        changes_a_view = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if changes_a_view or needed.intersection(step.outputs):
            needed.update(step.reads(_Value))
            steps.insert(0, step)
    return _inline_shared_modules(steps), features


def _inline_shared_modules(steps: list[_Step]) -> list[_Step]:
    """Inline each module whose weights are also used outside it, so that those weights stay shared."""
    users: dict[object, list[set[nn.Module]]] = {}
    for step in steps:
        weights = step.target.parameters() if isinstance(step.target, nn.Module) else step.reads(nn.Parameter)
        for weight in weights:
            users.setdefault(weight, []).append({module for module, _ in step.callers})
    inlined = {module for each in users.values() for module in set.union(*each) - set.intersection(*each)}
    return [replace(step, callers=tuple(c for c in step.callers if c[0] not in inlined)) for step in steps]


@dataclass(eq=False)
class _Part:
    """Holds the code that makes a module or a weight, and the tensors that are loaded into it."""

    code: str
    state: Mapping[str, Tensor]


def _constructor_call(name: str, parts: Mapping[str, _Part], by_name: bool) -> _Part:
    arguments = [f"{key}={part.code}" if by_name else part.code for key, part in parts.items()]
    if len(inside := ", ".join(arguments)) > 60 or "\n" in inside:
        inside = "\n" + textwrap.indent(",\n".join(arguments), "    ") + ",\n"
    state = {
        f"{key}.{own}".rstrip("."): one for key, part in parts.items() for own, one in part.state.items()
    }
    return _Part(f"{name}({inside})", state)


def _layer(module: nn.Module) -> _Part:
    """Write a layer's constructor call. torch's layers keep each of its arguments as an attribute."""
    kind = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn"))
    arguments = []
    for name, parameter in inspect.signature(kind).parameters.items():
        value, usual = getattr(module, name, parameter.default), parameter.default
        if name == "bias":
            value = value is not None or module.weight is None
        if value not in (usual, (usual, usual)):
            arguments.append(repr(value) if usual is parameter.empty else f"{name}={value!r}")
    state = {key: value for key, value in module.state_dict().items() if "." not in key}
    return _Part(f"nn.{kind.__name__}({', '.join(arguments)})", state)


def _weight(tensor: Tensor) -> _Part:
    dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    kind = "Parameter" if isinstance(tensor, nn.Parameter) else "Buffer"
    return _Part(f"nn.{kind}(torch.empty({tuple(tensor.shape)}{dtype}))", {"": tensor})


class _ForwardWriter:
    """Writes one module's `forward`, and collects the parts that it uses."""

    def __init__(self, module: nn.Module, inputs: Sequence[_Value], made: dict[Any, _Part]):
        members: Any = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
        self._paths, self._made = {member: path for path, member in members}, made
        self._inputs, self._names = inputs, dict[_Value, str]()
        self._arguments, self._setup = [*map(self._assign, inputs)], dict[str, str]()
        self._owners: dict[Tensor, tuple[nn.Module, str]] = {}
        self.parts: dict[str, _Part] = {}

    def code(self, steps: Sequence[_Step], outputs: Sequence[_Value]) -> str:
        """Return the method's source. A variable's name is used again after its last read."""
        last_use = {value: step for step in steps for value in step.reads(_Value)}
        for layer in (step.target for step in steps if isinstance(step.target, nn.Module)):
            self._owners |= {weight: (layer, name) for name, weight in layer.named_parameters(recurse=False)}
        lines = []
        for step in steps:
            call = self._call(step)
            for value in step.reads(_Value):
                if last_use[value] is step and value not in outputs and step.target is not Tensor.__setitem__:
                    self._names.pop(value, None)
            comma = "," if step.is_tuple and len(step.outputs) == 1 else ""
            lines.append(f"{', '.join(map(self._assign, step.outputs))}{comma} = {call}")
        lines = [*self._setup.values(), *lines, f"return {', '.join(map(self._text, outputs))}"]
        # Turn a final `x = f(y)` and `return x` into `return f(y)`.
        lines[-2:] = [re.sub(r"^(\w+) = (.*)\nreturn \1$", r"return \2", "\n".join(lines[-2:]))]
        body = textwrap.indent("\n".join(lines), " " * 8)
        return f"    def forward({', '.join(['self', *self._arguments])}):\n{body}"

    def _assign(self, value: _Value) -> str:
        """Return the value's variable, which is the first free name if it has none yet."""
        names = itertools.chain("xyzuvw", map("t{}".format, itertools.count(1)))
        return self._names.setdefault(value, next(name for name in names if name not in self._names.values()))

    def _call(self, step: _Step) -> str:
        """Return the expression of one step."""
        args = [*map(self._text, step.args)]
        keywords = [
            f"{k}={'self.training' if k == 'training' else self._text(v)}" for k, v in step.kwargs.items()
        ]
        function = (
            self._text(step.target) if isinstance(step.target, nn.Module) else resolve_name(step.target)
        )
        if not (method := re.fullmatch(r"torch\.Tensor\.(.*)", function or "")):
            function = function or f"torch.ops.{step.target}"
            return f"{function.replace('torch.nn.functional', 'F')}({', '.join(args + keywords)})"
        name, (this, *others) = method[1], args
        if name in _INFIX and len(others) == 1 and not keywords:
            return f"{this} {_INFIX[name]} {others[0]}"
        if name in ("__getitem__", "__setitem__"):
            index = step.args[1] if isinstance(step.args[1], tuple) else [step.args[1]]
            item = f"{this}[{', '.join(map(self._index, index))}]"
            return item if name == "__getitem__" else f"{this}; {item} = {others[1]}"
        if name.endswith(".__get__"):
            return f"{this}.{name.removesuffix('.__get__')}"
        return f"{this}.{name}({', '.join(others + keywords)})"

    def _index(self, item: Any) -> str:
        if not isinstance(item, slice):
            return "..." if item is Ellipsis else self._text(item)
        ends = ("" if end is None else self._text(end) for end in (item.start, item.stop, item.step))
        return ":".join(ends).removesuffix(":")

    def _text(self, item: Any) -> str:
        """Return the expression of one argument."""
        if isinstance(item, _Value):
            return self._names[item]
        if isinstance(item, Tensor) and item in self._owners:
            return f"{self._text(self._owners[item][0])}.{self._owners[item][1]}"
        if isinstance(item, Tensor | nn.Module):
            return f"self.{self._member(item)}"
        if isinstance(item, list | tuple):
            inside = ", ".join(map(self._text, item))
            return f"[{inside}]" if isinstance(item, list) else f"({inside}{',' * (len(item) == 1)})"
        if isinstance(item, torch.device):
            self._setup["device"] = f"device = {self._arguments[0]}.device"
            return "device"
        if isinstance(item, int) and item and item % _BATCH == 0:
            place = next(place for place, one in enumerate(self._inputs) if one.shape[0] % _BATCH == 0)
            self._setup["batch"] = f"batch = {self._arguments[place]}.shape[0]"
            share = Fraction(item, self._inputs[place].shape[0])
            return "batch" if share == 1 else f"(batch * {share.numerator} // {share.denominator})"
        return re.sub(r"^-?inf$", r"float('\g<0>')", repr(item))

    def _member(self, item: Tensor | nn.Module) -> str:
        """Add a weight or a module to the parts, and return its attribute's name."""
        if item not in self._made:
            self._made[item] = _weight(item) if isinstance(item, Tensor) else _layer(item)
        name = re.sub(r"\W", "_", self._paths.get(item, "constant") or "layer")
        if name[0].isdigit() or keyword.iskeyword(name) or hasattr(nn.Module, name):
            name = f"part_{name}"
        while self.parts.setdefault(name, self._made[item]) is not self._made[item]:
            name += "_"
        return name


class _ClassWriter:
    """Writes a class for each module. Modules of one type with the same `forward` share a class."""

    def __init__(self, steps: Sequence[_Step], features: _Value):
        self.names: dict[tuple[str, str], str] = {}
        self._readers = Counter([features, *_reads(steps)])

    def part(self, steps: Sequence[_Step], depth: int = 0) -> tuple[_Part, _Step]:
        """Turn one call of a module into code, and into the single step that its caller sees."""
        module, made = steps[0].callers[depth][0], dict[Any, _Part]()
        written, reads = [value for step in steps for value in step.outputs], list(_reads(steps))
        inputs = [value for value in dict.fromkeys(reads) if value not in written]
        outputs = [value for value in written if self._readers[value] > reads.count(value)]
        own = []
        for callee, group in itertools.groupby(steps, lambda step: step.callers[depth + 1 : depth + 2]):
            called = list(group)
            if callee:
                part, call = self.part(called, depth + 1)
                made.setdefault(call.target, part)
                called = [call]
            own += called
        forward, call = _ForwardWriter(module, inputs, made), _Step(module, tuple(inputs), {}, outputs)
        code = forward.code(own, outputs)
        # A chain of layers becomes an nn.Sequential, unless that would cost many layers their names.
        is_plain = depth and (isinstance(module, nn.Sequential) or len(own) <= 2)
        if not (is_plain and len(forward.parts) == len(own) and _is_chain(inputs, own, outputs)):
            return _constructor_call(
                self._name(type(module).__name__, code), forward.parts, by_name=True
            ), call
        links = {str(place): part for place, part in enumerate(forward.parts.values())}
        return links["0"] if len(links) == 1 else _constructor_call(
            "nn.Sequential", links, by_name=False
        ), call

    def _name(self, kind: str, code: str) -> str:
        names = itertools.chain([kind], (f"{kind}{number}" for number in itertools.count(2)))
        taken = {"Block", "Path", "F", *self.names.values()}
        return self.names.setdefault((kind, code), next(name for name in names if name not in taken))


def _is_chain(inputs: list[_Value], steps: Sequence[_Step], outputs: list[_Value]) -> bool:
    """Say whether each step is a module that takes only the output of the one before it."""
    *given, last = inputs, *(step.outputs for step in steps)
    return last == outputs and all(
        isinstance(step.target, nn.Module) and len(values) == 1 and list(step.args) == values
        for step, values in zip(steps, given, strict=True)
    )


def _reads(steps: Sequence[_Step]) -> Iterator[_Value]:
    return (value for step in steps for value in step.reads(_Value))


def to_code(module: nn.Module, size: Size) -> tuple[str, bytes]:
    """Return the source of a Python file, and the safetensors file that goes beside it."""
    steps, features = _trace(with_fixed_shapes(copy.deepcopy(module)), size)
    classes = _ClassWriter(steps, features)
    network, _ = classes.part(steps)
    source = _FILE.format(
        height=size[0],
        width=size[1],
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
        dim=features.shape[1],
        classes="\n\n\n".join(f"class {name}(Block):\n{code}" for (_, code), name in classes.names.items()),
        network=textwrap.indent(network.code, "    ").lstrip(),
    )
    return source, save({key: value.detach().contiguous().clone() for key, value in network.state.items()})
