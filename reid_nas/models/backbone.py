"""Other libraries' models, wrapped whole. Each gives its last maps, after the earlier ones if asked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.arch import StemSpec
from reid_nas.models.batch_norm import batch_norms
from reid_nas.models.convolutions import with_fast_convolutions
from reid_nas.models.torchreid_zoo import build_torchreid_model, require_size
from reid_nas.models.weights_io import load_exactly, read_state_dict
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size
from reid_nas.system.errors import InputError, did_you_mean, first_line
from reid_nas.system.progress import log

_OFFLINE = "Give the weights as model.weights=FILE, or start from random ones with model.weights=none."


def create(name: str, weights: str = "none", **options: Any) -> Any:
    """Builds a timm model or an OSNet. timm fits a file's keys to the model, as it does a download's."""
    if name.startswith("osnet"):
        return with_fast_convolutions(_osnet(name, weights))
    import timm

    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'; {did_you_mean(name, timm.list_models())}")
    if is_file := weights not in ("hub", "none"):
        state = read_state_dict(Path(weights))
        options["pretrained_cfg_overlay"] = {"state_dict": state, "custom_load": False}
    try:
        model = timm.create_model(name, pretrained=weights != "none", **options)
    except Exception as error:  # timm passes on whatever the hub client or the model raises
        if is_file:
            detail = " ".join(str(error).split())[:300]
            raise InputError(f"The weights in {weights} do not match '{name}': {detail}") from None
        remedy = f" {_OFFLINE}" if weights == "hub" else ""
        raise InputError(f"The backbone '{name}' cannot be loaded: {first_line(error)}.{remedy}") from None
    model.pretrained_cfg.pop("state_dict", None)
    return with_fast_convolutions(model)


def _osnet(name: str, weights: str) -> Any:
    if weights == "hub":
        raise InputError(f"'{name}' has no weights on timm's hub. {_OFFLINE}")
    model: Any = build_torchreid_model(name, 1)
    del model.classifier
    if weights != "none":
        state = read_state_dict(Path(weights))
        load_exactly(model, {k: v for k, v in state.items() if not k.startswith("classifier.")}, weights)
    model.pretrained_cfg = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    return model


class Renormalise(nn.Module):
    """Takes images that are normalised as for our other networks, whatever the model's own convention."""

    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, model: Any):
        super().__init__()
        own = tuple(model.pretrained_cfg["mean"]), tuple(model.pretrained_cfg["std"])
        self.is_needed = own != (IMAGENET_MEAN, IMAGENET_STD)
        ours, theirs = (torch.tensor(one).view(2, 3, 1, 1) for one in ((IMAGENET_MEAN, IMAGENET_STD), own))
        self.register_buffer("input_scale", ours[1] / theirs[1])
        self.register_buffer("input_shift", (ours[0] - theirs[0]) / theirs[1])

    def forward(self, images: Tensor) -> Any:
        return images * self.input_scale + self.input_shift if self.is_needed else images


def strided_layers(model: nn.Module) -> list[Any]:
    kinds = nn.Conv2d | nn.AvgPool2d | nn.MaxPool2d
    return [layer for layer in model.modules() if isinstance(layer, kinds) and layer.stride in (2, (2, 2))]


def set_stride(layers: Sequence[Any], stride: tuple[int, int]) -> None:
    for layer in layers:
        if not isinstance(layer, nn.Conv2d) and layer.kernel_size in (2, layer.stride):
            layer.kernel_size = stride  # a pool without overlap, which must keep the size of the branch
        layer.stride = stride


class TimmBackbone(Renormalise):
    """It can end after any of its `cuts`, each of which leaves out that many stages or transformer blocks."""

    def __init__(self, spec: StemSpec, size: Size, weights: str, earlier: bool, cuts: Sequence[int]):
        name = str(spec.backbone)
        with torch.device("meta"):
            probe = create(name)
        if not hasattr(probe, "forward_intermediates"):
            raise InputError(f"timm gives no feature maps of '{name}'. Choose another backbone.")
        super().__init__(probe)
        is_fixed = bool(probe.pretrained_cfg.get("fixed_input_size"))
        self.fixed_size = size if is_fixed else None
        """A transformer's position embeddings and windows are made for one size."""
        self.model = model = create(name, weights, num_classes=0, **({"img_size": size} if is_fixed else {}))
        self.levels, self._earlier = len(model.feature_info), earlier
        if self.levels - 1 - max(cuts) < earlier:
            raise InputError(f"'{name}' has only {self.levels} stages. Lower stem.cut.")
        last = self.levels - 1 - min(cuts)
        # timm counts EfficientNet's last convolution as part of the head, though the final maps come from it.
        probe.prune_intermediate_layers([last], prune_norm=False, prune_head=True)
        prunes_head = min(cuts) > 0 or probe.num_features == model.num_features
        model.prune_intermediate_layers([last], prune_norm=False, prune_head=prunes_head)
        try:
            self.widths = self._fitted(size, spec.last_stride, cuts)
            """By cut, the channels of each map that it gives."""
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"'{name}' cannot take {size[0]}x{size[1]} images at a last stride of {spec.last_stride} "
                f"({first_line(error)}). Check data.height and data.width."
            ) from None

    @property
    def use_layer_decay(self) -> bool:
        """BatchNorm cancels a change in the scale of weights. Models without it need smaller steps."""
        return self.fixed_size is not None or not batch_norms(self)

    @torch.no_grad()
    def _fitted(self, size: Size, last_stride: int, cuts: Sequence[int]) -> dict[int, list[int]]:
        """The last strided layers are found by what they put out, which works for any family."""
        example, heights = torch.zeros(1, 3, *size), dict[nn.Module, int]()
        hooks = [
            layer.register_forward_hook(lambda layer, _, maps: heights.update({layer: maps.shape[2]}))
            for layer in strided_layers(self.model)
        ]
        maps = self.eval()(example, min(cuts))
        for hook in hooks:
            hook.remove()
        if last_stride == 1:
            last = [layer for layer, height in heights.items() if height == maps[-1].shape[2]]
            if not last or self.fixed_size:
                raise ValueError("its stride is fixed")
            set_stride(last, (1, 1))
        widths = {cut: [one.shape[1] for one in self(example, cut)] for cut in cuts}
        self.train()
        return widths

    def forward(self, images: Tensor, cut: int = 0) -> list[Tensor]:
        if self.fixed_size and tuple(images.shape[2:]) != self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear")
        last = self.levels - 1 - cut
        options = {"indices": [last - 1, last][not self._earlier :], "norm": self.fixed_size is not None}
        images = super().forward(images)
        if cut:
            return self.model.forward_intermediates(
                images, stop_early=True, intermediates_only=True, **options
            )
        # Some families end in a further convolution or norm, which no intermediate map has passed.
        final, maps = self.model.forward_intermediates(images, **options)
        wanted = (self.model.num_features, *maps[-1].shape[2:])
        return [*maps[:-1], final if isinstance(final, Tensor) and final.shape[1:] == wanted else maps[-1]]

    def set_recompute(self) -> None:
        try:
            self.model.set_grad_checkpointing()
        except (AssertionError, AttributeError, NotImplementedError):  # timm's three ways of saying no
            log.warning(
                "recompute has no effect: timm cannot recompute this model. Raise accumulate instead."
            )

    def depths(self) -> dict[nn.Parameter, int]:
        """Says how many layers lie between each weight and the output."""
        from timm.models import group_parameters

        weights = dict(self.model.named_parameters())
        if hasattr(self.model, "group_matcher"):
            layers = group_parameters(self.model, self.model.group_matcher(coarse=False), reverse=True)
        else:  # each stage counts as one layer
            ends = [info["module"] for info in self.model.feature_info]
            layers = {
                name: next((n for n, end in enumerate(ends) if name.startswith(end)), 0) for name in weights
            }
        top = max(layers.values())
        return {weight: top - layers.get(name, top) for name, weight in weights.items()}


class TorchreidBackbone(nn.Module):
    """It gives the model's features, as maps of one position."""

    def __init__(self, spec: StemSpec, size: Size):
        super().__init__()
        self.model = build_torchreid_model(str(spec.backbone), 1)
        require_size(self.model.eval(), str(spec.backbone), size)
        for name, _ in list(self.model.named_children()):
            if name.startswith("classifier"):
                delattr(self.model, name)
        with torch.no_grad():
            self.widths = {0: [self.eval()(torch.zeros(1, 3, *size))[0].shape[1]]}
        self.train()

    def train(self, mode: bool = True) -> "TorchreidBackbone":
        super().train(mode)
        self.model.training = False  # its layers train, but it returns features and not logits
        return self

    def forward(self, images: Tensor, cut: int = 0) -> list[Tensor]:
        return [self.model(images)[:, :, None, None]]


def stages_of(name: str, weights: str, strides: Sequence[int]) -> list[nn.Sequential]:
    """For `stem.kind: backbone`: the start of a timm model, and then its last stages at these strides."""
    model = create(name, weights, features_only=True)
    if not isinstance(model, nn.ModuleDict) or len(model.return_layers) <= len(strides):  # type: ignore[arg-type]
        raise InputError(f"'{name}' is not a chain of {len(strides)} stages. Use stem.kind: template.")
    if weights != "none" and Renormalise(model).is_needed:
        raise InputError(f"'{name}' has its own mean and deviation. Use stem.kind: template.")
    ends, pieces = list(model.return_layers)[-len(strides) - 1 : -1], [nn.Sequential()]  # type: ignore[arg-type]
    for key, layer in model.items():
        pieces[-1].append(layer)
        if key in ends:
            pieces.append(nn.Sequential())
    for piece, stride in zip(pieces[1:], strides, strict=True):
        set_stride(strided_layers(piece), (stride, stride))
    return pieces
