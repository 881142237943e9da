"""Wraps a whole timm or torchreid model as a network's stem."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.arch import StemSpec
from reid_nas.models.batch_norm import batch_norms
from reid_nas.models.pretrained import Backbone
from reid_nas.models.stem import Renormalise, Stem, set_stride, strided_layers
from reid_nas.models.torchreid_zoo import build_torchreid_model, require_size
from reid_nas.models.weights_io import load_exactly
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.progress import log


class TimmBackbone(Stem, Renormalise):
    """Holds a timm model that can end at any of `cuts`. A cut leaves out that many stages or blocks.

    With `earlier`, it also gives the maps of the stage before the last.
    """

    def __init__(self, spec: StemSpec, size: Size, weights: str, earlier: bool, cuts: Sequence[int]):
        name = str(spec.backbone)
        with torch.device("meta"):
            probe = Backbone(name).model
        if not hasattr(probe, "forward_intermediates"):
            raise InputError(f"timm gives no feature maps of '{name}'. Choose another backbone.")
        super().__init__(probe)
        is_fixed = bool(probe.pretrained_cfg.get("fixed_input_size"))
        self.fixed_size = size if is_fixed else None
        """A transformer's position embeddings and windows are made for one size."""
        backbone = Backbone(name, weights, num_classes=0, **({"img_size": size} if is_fixed else {}))
        self.model = model = backbone.model
        self.levels, self._earlier = len(model.feature_info), earlier
        if self.levels - max(cuts) < (2 if earlier else 1):
            raise InputError(f"'{name}' has only {self.levels} stages. Lower stem.cut.")
        last = self.levels - 1 - min(cuts)
        # timm counts EfficientNet's last convolution as part of the head, though the final maps come from it.
        probe.prune_intermediate_layers([last], prune_norm=False, prune_head=True)
        prunes_head = min(cuts) > 0 or probe.num_features == model.num_features
        model.prune_intermediate_layers([last], prune_norm=False, prune_head=prunes_head)
        backbone.require_loaded([model])
        try:
            self.widths = self._set_stride_and_measure(size, spec.last_stride, cuts)
            """For each cut, the channels of each map that it gives."""
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"'{name}' cannot take {size[0]}x{size[1]} images at a last stride of {spec.last_stride} "
                f"({first_line(error)}). Check data.height and data.width."
            ) from None

    @property
    def use_layer_decay(self) -> bool:
        """Return whether early layers should learn more slowly, as in transformers and without BatchNorm."""
        return self.fixed_size is not None or not batch_norms(self)

    @torch.no_grad()
    def _set_stride_and_measure(
        self, size: Size, last_stride: int, cuts: Sequence[int]
    ) -> dict[int, list[int]]:
        """Set the last stride and return the widths. The layers to change are found by their maps' size."""
        example, heights = torch.zeros(1, 3, *size), dict[nn.Module, int]()
        hooks = [
            layer.register_forward_hook(lambda layer, _, maps: heights.update({layer: maps.shape[2]}))
            for layer in strided_layers(self.model).values()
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
        indices = [last - 1, last] if self._earlier else [last]
        options = {"indices": indices, "norm": self.fixed_size is not None}
        images = super().forward(images)
        if cut:
            return self.model.forward_intermediates(
                images, stop_early=True, intermediates_only=True, **options
            )
        # Some families end in a further convolution or norm, which no intermediate map has passed.
        final, maps = self.model.forward_intermediates(images, **options)
        wanted = (self.model.num_features, *maps[-1].shape[2:])
        if isinstance(final, Tensor) and final.shape[1:] == wanted:
            return [*maps[:-1], final]
        return list(maps)

    def maps(self, images: Tensor, cut: int, norm: Any) -> list[Tensor]:
        return self(images, cut)

    def enable_recompute(self) -> None:
        try:
            self.model.set_grad_checkpointing()
        except (AssertionError, AttributeError, NotImplementedError):  # timm's three ways of saying no
            log.warning(
                "recompute has no effect: timm cannot recompute this model. Raise accumulate instead."
            )

    def depths(self) -> dict[nn.Parameter, int]:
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


class TorchreidBackbone(Stem):
    """Holds a torchreid model without its classifier, and returns its features as 1x1 maps."""

    def __init__(self, name: str, size: Size):
        super().__init__()
        self.model = build_torchreid_model(name, 1)
        require_size(self.model.eval(), name, size)
        for child, _ in list(self.model.named_children()):
            if child.startswith("classifier"):
                delattr(self.model, child)
        with torch.no_grad():
            self.width: int = self.eval()(torch.zeros(1, 3, *size)).shape[1]
        self.train()

    def train(self, mode: bool = True) -> "TorchreidBackbone":
        super().train(mode)
        self.model.training = False  # its layers train, but it returns features and not logits
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)[:, :, None, None]

    def load_model(self, model: nn.Module, source: object) -> None:
        state = {key: value for key, value in model.state_dict().items() if not key.startswith("classifier")}
        load_exactly(self.model, state, source)
