"""Loads a backbone's weights strictly: each weight that a network uses is loaded, or the file is refused."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from reid_nas.models.convolutions import with_fast_convolutions
from reid_nas.models.torchreid_zoo import build_torchreid_model
from reid_nas.models.weights_io import read_state_dict, zero_dead_weights
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from reid_nas.system.errors import InputError, did_you_mean, first_line
from reid_nas.system.progress import log

_WITHOUT_HUB = "Give the weights as model.weights=FILE, or start from random ones with model.weights=none."
_load_state_dict = nn.Module.load_state_dict


class Backbone:
    """Builds a timm model or an OSNet. Once the parts to keep are known, pass them to `require_loaded`.

    `weights` is `hub`, `none` or a file. `options` go to `timm.create_model`.
    """

    def __init__(self, name: str, weights: str = "none", **options: Any):
        self._name, self._source = name, weights
        self._names: dict[Tensor, str] = {}
        self._faults: dict[str, str] = {}
        """Why each of the model's weights that is still random could not be loaded."""
        self._surplus: list[str] = []
        """The file's weights that the model has no place for, apart from a classifier."""
        model = self._osnet(weights) if name.startswith("osnet") else self._timm_model(weights, options)
        self.model: Any = with_fast_convolutions(model)

    def require_loaded(self, parts: Iterable[nn.Module]) -> None:
        """Refuse the file unless it filled all of these parts. A deeper model's file is refused too."""
        tensors = (tensor for part in parts for tensor in part.state_dict(keep_vars=True).values())
        used = [self._names[tensor] for tensor in tensors if tensor in self._names]
        used_layers = set(map(_top_level, used))
        missing = [f"{key} {self._faults[key]}" for key in used if key in self._faults]
        unexpected = [f"{key} is not expected" for key in self._surplus if _top_level(key) in used_layers]
        if faults := missing + unexpected:
            instead = f" The file has other names, such as {self._surplus[0]}." if self._surplus else ""
            raise InputError(
                f"The weights in {self._source} do not match '{self._name}': {'; '.join(faults[:3])} "
                f"({len(faults)} differences).{instead if missing else ''} Name the backbone that they were "
                "trained with, or save them under its own names, without a prefix."
            )
        if self._surplus:
            layers = ", ".join(sorted(set(map(_top_level, self._surplus))))
            log.info(f"'{self._name}' does not use these layers of {self._source}: {layers}.")

    def _load(self, model: Any, state: Mapping[str, Tensor], strict: bool = False) -> Any:
        """Load the weights that fit, and note those that do not. It stands in for `load_state_dict`."""
        wanted = model.state_dict(keep_vars=True)
        self._names = {tensor: key for key, tensor in wanted.items()}
        for key, tensor in wanted.items():
            if key not in state:
                if not key.endswith("num_batches_tracked"):  # files from before PyTorch 0.4.1 lack it
                    self._faults[key] = "is missing"
            elif state[key].shape != tensor.shape:
                self._faults[key] = f"has shape {tuple(state[key].shape)} instead of {tuple(tensor.shape)}"
            elif not state[key].isfinite().all():
                self._faults[key] = "is not finite"
        classifiers = model.pretrained_cfg.get("classifier") or ()
        heads = set(map(_top_level, [classifiers] if isinstance(classifiers, str) else classifiers))
        self._surplus = [key for key in state if key not in wanted and _top_level(key) not in heads]
        fitting = {key: state[key] for key in wanted if key in state and key not in self._faults}
        return _load_state_dict(model, fitting, strict=False)

    def _osnet(self, weights: str) -> nn.Module:
        if weights == "hub":
            raise InputError(f"'{self._name}' has no weights on timm's hub. {_WITHOUT_HUB}")
        model: Any = build_torchreid_model(self._name, 1)
        del model.classifier
        model.pretrained_cfg = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "classifier": "classifier"}
        if weights != "none":
            self._load(model, read_state_dict(Path(weights)))
            zero_dead_weights(model)
        return model

    def _timm_model(self, weights: str, options: dict[str, Any]) -> nn.Module:
        import timm

        name = self._name
        if not timm.is_model(name):
            raise InputError(f"timm has no model '{name}'; {did_you_mean(name, timm.list_models())}")
        try:
            if weights == "none":
                return timm.create_model(name, **options)
            state = _cached_weights(name) if weights == "hub" else read_state_dict(Path(weights))
            given = {"state_dict": state, "custom_load": False, "label_offset": 0} if state else {}
            # timm renames old keys and resizes position embeddings, which we need. But it then loads
            # loosely or strictly by the number of classes, and does not say what it has left out.
            with patch.object(nn.Module, "load_state_dict", lambda *args, **kw: self._load(*args, **kw)):
                model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=given, **options)
        except InputError:
            raise
        except Exception as error:  # timm passes on whatever the hub's client or the model raises
            reason = first_line(error)
            if weights not in ("hub", "none"):
                raise InputError(f"The weights in {weights} do not match '{name}': {reason}") from None
            remedy = f" {_WITHOUT_HUB}" if weights == "hub" else ""
            raise InputError(f"The backbone '{name}' cannot be loaded: {reason}.{remedy}") from None
        model.pretrained_cfg.pop("state_dict", None)
        return model


def _top_level(key: str) -> str:
    return key.partition(".")[0]


def _cached_weights(name: str) -> dict[str, Tensor] | None:
    """Read a timm model's weights from the hub's cache, without asking the network. None if it has none."""
    from huggingface_hub import try_to_load_from_cache
    from timm.models import get_pretrained_cfg
    from timm.models._hub import HF_WEIGHTS_NAME, _get_safe_alternatives, hf_split

    config = get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id or config.custom_load == "hf":  # the last is no state dict
        return None
    (repository, revision), listed = hf_split(config.hf_hub_id), config.hf_hub_filename or HF_WEIGHTS_NAME
    for filename in (*_get_safe_alternatives(listed), listed):
        if isinstance(file := try_to_load_from_cache(repository, filename, revision=revision), str):
            try:
                return read_state_dict(Path(file))
            except InputError:
                raise InputError(
                    f"The cached weights of '{name}' are truncated or damaged. "
                    f"Delete {Path(file).resolve()}, and they will be downloaded again."
                ) from None
    return None
