"""torchreid as it comes, and OSNet-AIN's supernet assembled from its blocks. It has none of our tuning."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from reid_nas.config import Config, StageConfig
from reid_nas.data.dataset import Crop, encode
from reid_nas.preprocessing import Size
from reid_nas.system.torchreid_parts import data, losses, metrics, models, optim, utils

_ain = models.osnet_ain
_TEST_BATCH = 100


def _block(inputs: int, outputs: int, inner: bool, outer: bool) -> nn.Module:
    block = (_ain.OSBlockINin if inner else _ain.OSBlock)(inputs, outputs)
    # The paper's outer norm stands before the last ReLU; behind it, it costs the same.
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
    model = _ain.OSNet(classes, [[_FourBlocks] * 2] * 3, [2, 2, 2], [64, 256, 384, 512], conv1_IN=True)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.InstanceNorm2d):
            norm.affine, norm.weight, norm.bias = False, None, None  # type: ignore[assignment]
    return model


def build(name: str, classes: int) -> nn.Module:
    return models.build_model(name, classes, pretrained=False, use_gpu=False)


def _loader(crops: Sequence[Crop], transform: Any, **options: Any) -> DataLoader[Any]:
    class Images(torch.utils.data.Dataset[Any]):
        def __len__(self) -> int:
            return len(crops)

        def __getitem__(self, row: int) -> Any:
            return transform(utils.read_image(crops[row].path)), pids[row]

    pids = encode(crop.pid for crop in crops)
    return DataLoader(Images(), **options)


def training_step(
    model: nn.Module, crops: Sequence[Crop], config: Config, stage: StageConfig, device: torch.device
) -> Callable[[], None]:
    transform, _ = data.transforms.build_transforms(*config.data.size, ["random_flip", "color_jitter"])
    loader = _loader(
        crops, transform, batch_size=min(stage.batch_size, len(crops)), shuffle=True, drop_last=True
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    optimiser = optim.build_optimizer(model.to(device), "sgd", lr=stage.lr)
    criterion = losses.CrossEntropyLoss(
        model.get_parameter("classifier.bias").numel(), use_gpu=device.type == "cuda"
    )

    def step() -> None:
        images, pids = (part.to(device) for part in next(batches))
        logits = model(images)
        loss = criterion(logits, pids)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        loss.item(), metrics.accuracy(logits, pids)[0].item()

    return step


def embedding(
    model: nn.Module, crops: Sequence[Crop], size: Size, device: torch.device
) -> Callable[[], object]:
    loader = _loader(crops, data.transforms.build_transforms(*size, [])[1], batch_size=_TEST_BATCH)
    model.to(device).eval()
    return torch.no_grad()(lambda: torch.cat([model(images.to(device)).cpu() for images, _ in loader]))


def distances(rows: Any, columns: Any) -> Any:
    return metrics.compute_distance_matrix(
        torch.from_numpy(rows), torch.from_numpy(columns), "cosine"
    ).numpy()


def reranked(query: Any, gallery: Any) -> Any:
    return utils.re_ranking(distances(query, gallery), distances(query, query), distances(gallery, gallery))


def mean_average_precision(matrix: Any, labels: Any) -> float:
    ids = labels.query_pids, labels.gallery_pids, labels.query_camids, labels.gallery_camids
    return float(metrics.evaluate_rank(matrix, *ids)[1])
