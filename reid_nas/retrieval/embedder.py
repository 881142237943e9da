"""Turn images into features, with any model that reid-nas can open."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import PIL.Image
import torch
from PIL import ImageMode, ImageOps
from torch import Tensor, nn

from reid_nas.data.images import in_parallel, normalise, read_samples, resize
from reid_nas.data.levels import FULL_RANGE, Levels, choose_levels, marked_levels
from reid_nas.models.batch_norm import fold_batch_norm
from reid_nas.models.file import parse_calibration
from reid_nas.models.network import Network, for_camera
from reid_nas.preprocessing import InputKind, Size
from reid_nas.retrieval.features import probe_image
from reid_nas.retrieval.loader import Model, open_model
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.files import PathLike, warn_once
from reid_nas.system.hardware import choose_device
from reid_nas.system.progress import Progress, log

Image = PathLike | PIL.Image.Image | np.ndarray | Tensor
_MAX_CHANNELS = 4
_PIXELS_PER_CPU_BATCH = 16 * 256 * 128  # keeps a layer's output in the processor's cache
_GPU_BATCH = 256
_FEWEST_GREY_LEVELS = 8


class Embedder:
    """Turns crops into features. Make one with `Embedder.load`."""

    def __init__(self, forward: Callable[[Tensor], Tensor], size: Size, device: torch.device):
        self._forward, self._device = forward, device
        self.size = size
        """The height and width that images are resized to."""
        self.threshold: float | None = None
        """For an adapted model, the cosine that gives a false match rate of 1% at its site."""
        self.levels: tuple[int, int] | None = None
        """The values of black and white in 16-bit images, if the model was trained on such images."""
        self._of_camera: dict[str, Callable[[], Embedder]] = {}
        """For each camera of an adapted model, a function that builds its embedder."""
        self._max_batch = sys.maxsize
        """The most images in one pass, which falls when memory runs out."""
        self._for_all_cameras = self
        """The embedder for all cameras, if this one is for a single camera."""

    @classmethod
    def load(
        cls,
        model: PathLike,
        *,
        device: str = "auto",
        torchreid: str | None = None,
        size: Size | None = None,
        camera: str | None = None,
        input: InputKind | None = None,
    ) -> "Embedder":
        """Open a model.

        Args:
            model: A run folder, a .safetensors, a torchreid checkpoint, or an .onnx of any origin.
            device: `auto`, `cpu`, `cuda` or `mps`. An .onnx always runs on the CPU.
            torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
            size: The height and width for a model that does not record them, such as a torchreid
                checkpoint. By default 256x128, or 160x64 for `hacnn`.
            camera: For an adapted model, the camera that the crops come from. Its statistics suit them
                better than those of the whole site. Features of different cameras can be compared.
            input: What another program's .onnx takes: `normalised`, `centred`, `rgb01`, `rgb255` or
                `bgr255`. `reid-nas evaluate` finds that out from your crops.

        Returns:
            An embedder, to be called with images.
        """
        return embedder_for(open_model(model, torchreid, size, input), choose_device(device), camera)

    def __call__(
        self, images: Image | Iterable[Image], *, bgr: bool = False, batch_size: int | None = None
    ) -> np.ndarray:
        """Compute the features of some crops.

        Args:
            images: One image or several, of any sizes. Each is a file's path, a PIL image, or a uint8
                array or tensor: [H, W, 3], [3, H, W] or grey [H, W]. Put a lone [3, H, W] in a list,
                since it could also be three grey images. With `levels`, arrays may be uint16 too.
            bgr: The arrays are BGR, as OpenCV's are. It does not affect files or PIL images.
            batch_size: Images in one pass; by default what suits the device.

        Returns:
            float32 [n, D], not of unit length. Compare the rows by cosine.
        """
        items = _list_images(images)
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

    def _by_batch(self, items: Sequence[Image], bgr: bool, batch_size: int) -> Iterator[np.ndarray]:
        levels = Levels(*self.levels) if self.levels else None

        def pixels_of(image: Image) -> np.ndarray:
            return resize(_as_rgb(image, bgr, levels), self.size)

        def embedded(pixels: Iterable[np.ndarray]) -> np.ndarray:
            return self.embed_batch(normalise(np.stack(list(pixels)))).cpu().numpy()

        batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
        if self._device.type == "cpu" and len(batches) >= torch.get_num_threads():
            # Each core takes a whole batch, because small layers divide badly among threads.
            return in_parallel(lambda batch: embedded(map(pixels_of, batch)), batches, chunk=1)
        pixels = in_parallel(pixels_of, items)
        return (embedded(itertools.islice(pixels, len(batch))) for batch in batches)

    @torch.no_grad()
    def embed_batch(self, images: Tensor) -> Tensor:
        """Return the features of a normalised float batch [N, 3, H, W]. It is split if memory runs out."""
        while True:
            count = min(self._max_batch, len(images))
            try:
                return torch.cat(
                    [self._forward(part.to(self._device)) for part in images.split(self._max_batch)]
                )
            except torch.OutOfMemoryError:
                if count <= 1:
                    raise RunError(
                        f"{self._device} has no memory left for even one image. Free some, or use device=cpu."
                    ) from None
                self._max_batch = count // 2


def embedder_for(model: Model, device: torch.device, camera: str | None = None) -> Embedder:
    """Make the embedder of an opened model."""
    module = model.for_camera(camera).module
    if module is None:
        embedder = Embedder(OnnxModel(model.graph, model.input, model.path), model.size, torch.device("cpu"))
        calibration = parse_calibration(model.metadata, model.path)
        embedder.threshold, embedder.levels = calibration.threshold, calibration.levels
        return embedder
    if model.arch and model.arch.choices():
        log.warning(
            f"{model.path} is a supernet. Its features and scores are not those of a trained network."
        )
    embedder = embedder_of(module, model.size, device)
    if camera is not None:
        embedder._for_all_cameras = embedder_for(model, device)
    return embedder


def embedder_of(model: nn.Module, size: Size, device: torch.device) -> Embedder:
    """Make an embedder of a frozen copy of `model`."""
    example = torch.zeros(1, 3, *size, device=next(model.parameters()).device)
    folded = fold_batch_norm(model, example)
    embedder = Embedder(folded.to(device, memory_format=torch.channels_last), size, device)  # type: ignore[call-overload]
    if isinstance(model, Network):
        embedder.threshold, embedder.levels = model.site.threshold, model.levels

        def of_camera(name: str) -> Embedder:
            return embedder_of(for_camera(model, name, "The model"), size, device)

        embedder._of_camera = {name: partial(of_camera, name) for name in model.site.cameras}
    return embedder


def known_cameras(embedder: Embedder) -> list[str]:
    """Return the cameras for which an adapted model has statistics."""
    return list(embedder._of_camera)


def embed_crops(embedder: Embedder, images: Sequence[Image], cameras: Sequence[str]) -> np.ndarray:
    """Embed each image with its own camera's statistics, where the model has them."""
    if not set(cameras) & set(embedder._of_camera):
        return embedder(images)
    names = np.array(cameras)
    groups = {name: np.flatnonzero(names == name) for name in dict.fromkeys(cameras)}
    parts = []
    for name, rows in groups.items():
        embed = embedder._of_camera[name]() if name in embedder._of_camera else embedder
        parts.append(embed([images[row] for row in rows.tolist()]))
    return np.concatenate(parts)[np.argsort(np.concatenate(list(groups.values())))]


def signature_of(embedder: Embedder) -> np.ndarray:
    """Return features that tell models apart, and are the same for each camera of an adapted one."""
    return embedder._for_all_cameras(probe_image())[0]


def load_network(model: PathLike) -> nn.Module:
    """Load a trained model as a PyTorch module.

    Args:
        model: A run folder, a .safetensors or a torchreid checkpoint.

    Returns:
        The network, on the CPU and in evaluation mode. It maps RGB [N, 3, H, W], normalised by
        ImageNet's mean and deviation, to features [N, D].
    """
    if (module := open_model(model).module) is None:
        raise InputError(f"{model} is not a PyTorch model. Give a run folder or a .safetensors.")
    return module


def _list_images(images: Image | Iterable[Image]) -> list[Image]:
    """Turn one image, a stack of them or any iterable into a list."""
    if isinstance(images, str | os.PathLike | PIL.Image.Image):
        return [images]
    if isinstance(images, np.ndarray | Tensor):
        if images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= _MAX_CHANNELS):
            return [images]
        if images.ndim == 3 and len(images) in (3, 4):
            raise InputError(
                f"An array of shape {tuple(images.shape)} may be one channels-first image or {len(images)} "
                "grey ones. Pass [array] for one image, or list(array) for grey ones."
            )
    return list(images)


def _read_file(path: str, levels: Levels | None) -> np.ndarray:
    """Read a file as 8-bit pixels. A 16-bit one uses the model's levels, if they fit its dataset."""
    samples, dataset_levels = read_samples(path), marked_levels(path)
    if samples.dtype == np.uint8:
        return samples
    pixels = (choose_levels(dataset_levels, levels) or FULL_RANGE).to_bytes(samples)
    if not dataset_levels and np.ptp(pixels) < _FEWEST_GREY_LEVELS <= np.ptp(samples) // 16:
        warn_once(
            "A 16-bit image is read as almost blank, since the model does not know its camera's range. "
            "Set the embedder's `levels` to the values of black and white."
        )
    return pixels


def _as_rgb(image: Image, bgr: bool, levels: Levels | None = None) -> np.ndarray:
    """Convert an image to uint8 RGB [H, W, 3]. `bgr` applies only to arrays and tensors."""
    if isinstance(image, str | os.PathLike):
        return _read_file(os.fspath(image), levels)
    if isinstance(image, PIL.Image.Image):
        return _from_pillow(image, levels)
    given = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    if levels and given.dtype == np.uint16:
        given = levels.to_bytes(given)
    array = given[:, :, None] if given.ndim == 2 else given
    if array.ndim == 3 and array.shape[2] > _MAX_CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] > _MAX_CHANNELS or array.size == 0:
        raise InputError(
            "An image must be a path, a PIL image, or a uint8 array [height, width, 3] or "
            f"[3, height, width]; got {given.dtype} of shape {given.shape}."
        )
    if array.shape[2] < 3:  # grey, perhaps with alpha
        return np.ascontiguousarray(array[:, :, [0, 0, 0]])
    return np.ascontiguousarray(array[:, :, [2, 1, 0] if bgr else [0, 1, 2]])


def _from_pillow(image: PIL.Image.Image, levels: Levels | None) -> np.ndarray:
    # Pillow's own conversion would clip such an image at 255.
    is_over_8_bits = np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1
    if is_over_8_bits and not (levels and image.mode.startswith("I;16")):
        raise InputError(
            f"A PIL image of mode {image.mode} does not say which value is white. "
            "Scale it to 8 bits, or give its file's path."
        )
    try:
        upright = ImageOps.exif_transpose(image)
        pixels = np.asarray(upright, np.uint16) if is_over_8_bits else np.asarray(upright.convert("RGB"))
    except (OSError, ValueError) as error:  # Pillow decodes only now
        raise InputError(f"Cannot read a PIL image ({first_line(error)}). Open it again.") from None
    return _as_rgb(pixels, False, levels)
