"""Images to features, with any model that reid-nas can open."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reid_nas.data.images import in_parallel, normalise, read_image, resize
from reid_nas.models.file import load_model, locate_model
from reid_nas.models.folding import fold_batch_norm
from reid_nas.models.metadata import parse_metadata
from reid_nas.models.weights_io import load_torchreid_model
from reid_nas.spec.preprocessing import Size
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import PathLike
from reid_nas.system.hardware import choose_device
from reid_nas.system.progress import Progress, log

Image = PathLike | np.ndarray
TORCHREID_SIZE = (256, 128)
_PIXELS_PER_CPU_BATCH = 16 * 256 * 128  # keeps a layer's output in the processor's cache
_GPU_BATCH = 256


class Embedder:
    """Turns crops into features. Make one with `Embedder.load`."""

    def __init__(self, forward: Callable[[Tensor], Tensor], size: Size, device: torch.device):
        self._forward, self._device = forward, device
        self.size = size
        """The height and width that images are resized to."""

    @classmethod
    def load(
        cls, model: PathLike, *, device: str = "auto", torchreid: str | None = None, size: Size | None = None
    ) -> "Embedder":
        """Open a run folder, a .safetensors or an .onnx; or with `torchreid`, a checkpoint of that model.

        `size` is the height and width for a torchreid checkpoint, which does not record them.
        """
        path, chosen = locate_model(Path(model)), choose_device(device)
        if torchreid:
            return embedder_of(load_torchreid_model(torchreid, path), size or TORCHREID_SIZE, chosen)
        if size is not None:
            raise InputError(
                f"{path} records its input size. data.height and data.width are for --torchreid."
            )
        if path.suffix.lower() == ".onnx":
            session = onnx_session(path)
            _, size = parse_metadata(session.get_modelmeta().custom_metadata_map, path)
            return cls(onnx_forward(session), size, torch.device("cpu"))
        network, size = load_model(path)
        if network.choices is not None:
            log.warning(f"{path} is a supernet. Its features and scores are not those of a trained network.")
        return embedder_of(network, size, chosen)

    def __call__(
        self, images: Image | Iterable[Image], *, bgr: bool = False, batch_size: int | None = None
    ) -> np.ndarray:
        """Return float32 [n, D] for file paths, or for uint8 arrays [H, W, 3] of any size.

        Arrays are taken as RGB. Pass `bgr=True` for arrays from OpenCV; it does not affect files.
        """
        if isinstance(images, str | os.PathLike) or (
            isinstance(images, np.ndarray) and _is_one_image(images)
        ):
            images = [images]
        items: Sequence[Any] = list(images)
        if batch_size is None:
            on_cpu = max(1, _PIXELS_PER_CPU_BATCH // (self.size[0] * self.size[1]))
            batch_size = min(on_cpu, 64) if self._device.type == "cpu" else _GPU_BATCH
        if batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        if not items:
            return self([np.zeros((*self.size, 3), np.uint8)])[:0]

        features, done = np.empty(0), 0
        with Progress("embed", shown=len(items) > 2000) as progress:
            for result in self._by_batch(items, bgr, batch_size):
                if done == 0:
                    features = np.empty((len(items), result.shape[1]), np.float32)
                features[done : done + len(result)] = result
                done += len(result)
                progress.update(done / len(items))
        return features

    def _by_batch(self, items: Sequence[Any], bgr: bool, batch_size: int) -> Iterator[np.ndarray]:
        def pixels_of(image: Any) -> np.ndarray:
            return resize(_as_rgb(image, bgr), self.size)

        def embedded(pixels: Iterable[np.ndarray]) -> np.ndarray:
            return self.embed_batch(normalise(np.stack(list(pixels)))).cpu().numpy()

        batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
        if self._device.type == "cpu" and len(batches) >= torch.get_num_threads():
            # A batch to each core: small layers divide badly among threads.
            return in_parallel(lambda batch: embedded(map(pixels_of, batch)), batches, chunk=1)
        pixels = in_parallel(pixels_of, items)
        return (embedded(itertools.islice(pixels, len(batch))) for batch in batches)

    @torch.no_grad()
    def embed_batch(self, images: Tensor) -> Tensor:
        """Features of a normalised float batch [N, 3, H, W]."""
        return self._forward(images.to(self._device))


def _is_one_image(array: np.ndarray) -> bool:
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)


def _as_rgb(image: Any, bgr: bool) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return read_image(os.fspath(image))
    array = np.asarray(image)
    if array.dtype != np.uint8 or not _is_one_image(array) or array.size == 0:
        raise InputError(
            f"An image must be a path, or a uint8 array [height, width, 3]; "
            f"got {array.dtype} of shape {array.shape}."
        )
    array = np.atleast_3d(array)
    return np.ascontiguousarray(
        array[:, :, [0, 0, 0] if array.shape[2] < 3 else [2, 1, 0] if bgr else [0, 1, 2]]
    )


def embedder_of(model: nn.Module, size: Size, device: torch.device) -> Embedder:
    """An embedder of a frozen copy of `model`."""
    example = torch.zeros(1, 3, *size, device=next(model.parameters()).device)
    try:
        folded = fold_batch_norm(model, example)
    except RuntimeError as error:
        raise InputError(
            f"The model cannot take {size[0]}x{size[1]} images ({first_line(error)}). "
            "Check data.height and data.width."
        ) from None
    return Embedder(folded.to(device, memory_format=torch.channels_last), size, device)  # type: ignore[call-overload]


def onnx_session(model: Path | bytes) -> Any:
    """On one thread. Several may call it at once, and none spins between calls."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    try:
        content = model.read_bytes() if isinstance(model, Path) else model
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class
        name = model if isinstance(model, Path) else "The export"
        raise InputError(
            f"{name} is truncated or not an ONNX model ({first_line(error)}). Export it again."
        ) from None


def onnx_forward(session: Any) -> Callable[[Tensor], Tensor]:
    return lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])


def load_network(model: PathLike) -> nn.Module:
    """A trained model as a PyTorch module, from normalised RGB [N, 3, H, W] to features [N, D]."""
    return load_model(Path(model))[0]
