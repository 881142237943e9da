"""Build the baselines, with none of our tuning: torchreid as it comes, and plain timm and PyTorch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from reid_nas.arch import Architecture
from reid_nas.data.dataset import Crop, encode
from reid_nas.preprocessing import Size
from reid_nas.system.torchreid_parts import data, metrics, models, utils

_ain = models.osnet_ain
_TEST_BATCH, _GPU_WORKERS = 100, 4  # torchreid's defaults


def _block(inputs: int, outputs: int, inner: bool, outer: bool) -> nn.Module:
    block = (_ain.OSBlockINin if inner else _ain.OSBlock)(inputs, outputs)
    # The paper puts the outer norm before the last ReLU. After it, the cost is the same.
    return nn.Sequential(block, nn.InstanceNorm2d(outputs, affine=True)) if outer else block


class _FourBlocks(nn.ModuleList):
    def __init__(self, inputs: int, outputs: int):
        super().__init__(
            _block(inputs, outputs, *flags) for flags in itertools.product((False, True), repeat=2)
        )
        self.logits = nn.Parameter(torch.zeros(4))

    def forward(self, x: Tensor) -> Any:
        return sum(
            weight * block(x) for weight, block in zip(F.gumbel_softmax(self.logits, 10), self, strict=True)
        )


def supernet(classes: int) -> nn.Module:
    """Assemble OSNet-AIN's supernet from torchreid's own blocks."""
    model = _ain.OSNet(classes, [[_FourBlocks] * 2] * 3, [2, 2, 2], [64, 256, 384, 512], conv1_IN=True)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.InstanceNorm2d):
            norm.affine, norm.weight, norm.bias = False, None, None  # type: ignore[assignment]
    return model


def torchreid_model(name: str, classes: int) -> nn.Module:
    return models.build_model(name, classes, pretrained=False, use_gpu=False)


def timm_model(arch: Architecture, classes: int) -> nn.Sequential:
    """Build the `hand_cut` architecture from plain timm blocks and torch layers."""
    model, head = timm.create_model(str(arch.stem.backbone)), arch.head
    blocks = [block for stage in model.blocks for block in stage][: len(list(arch.cells()))]
    assert head.channels and head.features
    return nn.Sequential(
        *(model.conv_stem, model.bn1, *blocks),
        nn.Conv2d(arch.stages[-1].channels, head.channels, 1, bias=False),
        *(nn.BatchNorm2d(head.channels), nn.ReLU(inplace=True)),
        *(nn.AdaptiveMaxPool2d((None, 1)), nn.AdaptiveAvgPool2d((head.stripes, 1)), nn.Flatten()),
        nn.Linear(head.channels * head.stripes, head.features, bias=False),
        nn.BatchNorm1d(head.features, affine=False),
        nn.Linear(head.features, classes, bias=False),
    )


class _Images(Dataset[Any]):
    def __init__(self, crops: Sequence[Crop], transform: Any):
        self._crops, self._transform, self._pids = crops, transform, encode(crop.pid for crop in crops)

    def __len__(self) -> int:
        return len(self._crops)

    def __getitem__(self, index: int) -> Any:
        return self._transform(utils.read_image(self._crops[index].path)), self._pids[index]


def _loader(images: _Images, device: torch.device, **options: Any) -> DataLoader[Any]:
    """Build a loader. On a CPU it has no workers, which would read ahead during other contenders' turns."""
    workers = 0 if device.type == "cpu" else _GPU_WORKERS
    return DataLoader(images, num_workers=workers, persistent_workers=workers > 0, **options)


def batches(
    crops: Sequence[Crop], size: Size, batch_size: int, augment: list[str], device: torch.device
) -> Iterator[list[Tensor]]:
    images = _Images(crops, data.transforms.build_transforms(*size, augment)[0])
    loader = _loader(images, device, batch_size=min(batch_size, len(crops)), shuffle=True, drop_last=True)
    return ([part.to(device) for part in batch] for _ in itertools.count() for batch in loader)


def training_step(
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
    criterion: nn.Module,
    batch: Sequence[Tensor],
    autocast: AbstractContextManager[Any],
) -> None:
    """Take the step of torchreid's `ImageSoftmaxEngine`, which also reads the loss and the accuracy."""
    images, pids = batch
    with autocast:
        logits = model(images)
        loss = criterion(logits, pids)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    loss.item(), metrics.accuracy(logits, pids)[0].item()


def embedding(model: nn.Module, crops: Sequence[Crop], size: Size, device: torch.device) -> Callable[[], Any]:
    transform = data.transforms.build_transforms(*size, [])[1]
    loader = _loader(_Images(crops, transform), device, batch_size=_TEST_BATCH)
    model.to(device).eval()
    return torch.no_grad()(lambda: torch.cat([model(images.to(device)).cpu() for images, _ in loader]))


def distances(rows: Any, columns: Any) -> Any:
    return metrics.compute_distance_matrix(*map(torch.from_numpy, (rows, columns)), "cosine").numpy()


def reranked(query: Any, gallery: Any) -> Any:
    return utils.re_ranking(distances(query, gallery), distances(query, query), distances(gallery, gallery))


def mean_average_precision(matrix: Any, labels: Any) -> float:
    ids = labels.query_pids, labels.gallery_pids, labels.query_camids, labels.gallery_camids
    return float(metrics.evaluate_rank(matrix, *ids)[1])
