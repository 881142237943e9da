"""Other libraries' models, wrapped whole. Each gives its last maps, after the earlier ones if asked."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.arch import StemSpec
from reid_nas.models.parts import batch_norms
from reid_nas.models.torchreid_zoo import build_torchreid_model, require_size
from reid_nas.models.weights_io import read_state_dict
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size
from reid_nas.system.errors import InputError, did_you_mean, first_line


def _timm(name: str) -> Any:
    try:
        import timm
    except ImportError:
        raise InputError('A backbone needs timm. Install it with: pip install "timm>=1.0.16"') from None
    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'; {did_you_mean(name, timm.list_models())}")
    return timm


def create(name: str, weights: str = "none", **options: Any) -> Any:
    """timm itself fits a file's keys and position embeddings to the model, as it does a download's."""
    timm, options = _timm(name), {"pretrained": weights != "none"} | options
    if is_file := weights not in ("hub", "none"):
        state = read_state_dict(Path(weights))
        options["pretrained_cfg_overlay"] = {"state_dict": state, "custom_load": False}
    try:
        model = timm.create_model(name, **options)
    except Exception as error:  # timm passes on whatever the hub client or the model raises
        if is_file:
            detail = " ".join(str(error).split())[:300]
            raise InputError(f"The weights in {weights} do not match '{name}': {detail}") from None
        remedy = " Give a local file as model.weights." if options["pretrained"] else ""
        raise InputError(f"The backbone '{name}' cannot be loaded: {first_line(error)}.{remedy}") from None
    model.pretrained_cfg.pop("state_dict", None)
    return model


def has_imagenet_input(model: Any) -> bool:
    return (tuple(model.pretrained_cfg["mean"]), tuple(model.pretrained_cfg["std"])) == (
        IMAGENET_MEAN,
        IMAGENET_STD,
    )


def strided_layers(model: nn.Module) -> list[nn.Module]:
    kinds = nn.Conv2d | nn.AvgPool2d | nn.MaxPool2d
    return [layer for layer in model.modules() if isinstance(layer, kinds) and layer.stride in (2, (2, 2))]


def remove_stride(layers: Iterable[Any]) -> None:
    for layer in layers:
        layer.stride = (1, 1)
        if not isinstance(layer, nn.Conv2d) and layer.kernel_size in (2, (2, 2)):
            layer.kernel_size = (1, 1)  # a shortcut's pool, which must keep the size of the branch


class TimmBackbone(nn.Module):
    """Takes images that are normalised as for our other networks, whatever the model's own convention."""

    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, spec: StemSpec, size: Size, weights: str = "none", earlier: bool = False):
        super().__init__()
        name = str(spec.backbone)
        with torch.device("meta"):
            probe = create(name)
        if not hasattr(probe, "forward_intermediates"):
            raise InputError(f"timm gives no feature maps of '{name}'. Choose another backbone.")
        is_fixed = bool(probe.pretrained_cfg.get("fixed_input_size"))
        self.fixed_size = size if is_fixed else None
        """A transformer's position embeddings and windows are made for one size."""
        self.model = model = create(name, weights, num_classes=0, **({"img_size": size} if is_fixed else {}))
        self.levels = len(model.feature_info)
        last = self.levels - 1 - spec.cut
        if last < earlier:
            raise InputError(f"'{name}' has only {self.levels} stages. Lower stem.cut.")
        self._indices, self._is_cut = [last - 1, last][not earlier :], spec.cut > 0
        # timm counts EfficientNet's last convolution as part of the head, though the final maps come from it.
        probe.prune_intermediate_layers([last], prune_norm=False, prune_head=True)
        prunes_head = self._is_cut or probe.num_features == model.num_features
        model.prune_intermediate_layers([last], prune_norm=False, prune_head=prunes_head)

        own = model.pretrained_cfg
        ours = torch.tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
        theirs = torch.tensor([own["mean"], own["std"]]).view(2, 3, 1, 1)
        self.register_buffer("input_scale", ours[1] / theirs[1])
        self.register_buffer("input_shift", (ours[0] - theirs[0]) / theirs[1])
        self._renormalises = not has_imagenet_input(model)
        try:
            self.widths = self._fitted(size, spec.last_stride)
            """The channels of each map that it gives."""
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"'{name}' cannot take {size[0]}x{size[1]} images at a last stride of {spec.last_stride} "
                f"({first_line(error)}). Check data.height and data.width."
            ) from None

    @property
    def is_delicate(self) -> bool:
        """BatchNorm cancels a change in the scale of weights. Models without it need smaller steps."""
        return self.fixed_size is not None or not batch_norms(self)

    @torch.no_grad()
    def _fitted(self, size: Size, last_stride: int) -> list[int]:
        """The last strided layers are found by what they put out, which works for any family."""
        example, heights = torch.zeros(1, 3, *size), dict[nn.Module, int]()
        hooks = [
            layer.register_forward_hook(lambda layer, _, maps: heights.update({layer: maps.shape[2]}))
            for layer in strided_layers(self.model)
        ]
        maps = self.eval()(example)
        for hook in hooks:
            hook.remove()
        if last_stride == 1:
            last = [layer for layer, height in heights.items() if height == maps[-1].shape[2]]
            if not last or self.fixed_size:
                raise ValueError("its stride is fixed")
            remove_stride(last)
            maps = self(example)
        self.train()
        return [one.shape[1] for one in maps]

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.fixed_size and tuple(images.shape[2:]) != self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear")
        if self._renormalises:
            images = images * self.input_scale + self.input_shift
        options = {"indices": self._indices, "stop_early": self._is_cut, "norm": self.fixed_size is not None}
        if self._is_cut:
            return list(self.model.forward_intermediates(images, intermediates_only=True, **options))
        # Some families end in a further convolution or norm, which no intermediate map has passed.
        final, maps = self.model.forward_intermediates(images, **options)
        ends_in_maps = final.ndim == 4 and final.shape[1:] == (self.model.num_features, *maps[-1].shape[2:])
        return [*maps[:-1], final if ends_in_maps else maps[-1]]

    def depths(self) -> dict[nn.Parameter, int]:
        """How many layers lie between each weight and the output."""
        from timm.models import group_parameters

        layers = group_parameters(self.model, self.model.group_matcher(coarse=False), reverse=True)
        top = max(layers.values())
        return {weight: top - layers.get(name, top) for name, weight in self.model.named_parameters()}


class TorchreidBackbone(nn.Module):
    """Its features, as maps of one position."""

    def __init__(self, spec: StemSpec, size: Size):
        super().__init__()
        self.model = build_torchreid_model(str(spec.backbone), 1)
        require_size(self.model.eval(), str(spec.backbone), size)
        for name, _ in list(self.model.named_children()):
            if name.startswith("classifier"):
                delattr(self.model, name)
        with torch.no_grad():
            self.widths = [self.eval()(torch.zeros(1, 3, *size))[0].shape[1]]
        self.train()

    def train(self, mode: bool = True) -> "TorchreidBackbone":
        super().train(mode)
        self.model.training = False  # its layers train, but it returns features and not logits
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.model(images)[:, :, None, None]]


def whole_model(
    spec: StemSpec, size: Size, weights: str = "none", earlier: bool = False
) -> TimmBackbone | TorchreidBackbone:
    return (
        TimmBackbone(spec, size, weights, earlier) if spec.kind == "timm" else TorchreidBackbone(spec, size)
    )
