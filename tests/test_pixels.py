"""The forms of image that `Embedder` takes."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import STORED

from reid_nas import Embedder, InputError

PATH = next(STORED.glob("v1/people/query/0007_c1*"))
RGB = cv2.cvtColor(cv2.imread(str(PATH)), cv2.COLOR_BGR2RGB)


@pytest.fixture(scope="module")
def embed():
    return Embedder.load(STORED / "v1/finished/model.onnx")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA", "1"])
def test_a_pil_image_embeds_as_opencv_reads_its_file(embed, mode, tmp_path):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.png")
    wanted = embed(cv2.imread(str(tmp_path / "a.png")), bgr=True)
    with Image.open(tmp_path / "a.png") as image:
        assert image.mode == mode
        np.testing.assert_array_equal(embed(image), wanted)
        np.testing.assert_array_equal(embed([image], bgr=True), wanted)


def test_cmyk_and_turned_pil_images_embed_as_they_look(embed):
    inks = np.dstack([255 - RGB, np.zeros_like(RGB[..., 0])])
    turned = Image.fromarray(np.rot90(RGB))
    turned.getexif()[0x0112] = 6  # to be shown a quarter turn clockwise
    turned.info["exif"] = turned.getexif().tobytes()
    for image in (Image.frombytes("CMYK", RGB.shape[1::-1], inks.tobytes()), turned):
        np.testing.assert_array_equal(embed(image), embed(RGB))


def test_channels_may_come_first(embed):
    planes = RGB.transpose(2, 0, 1).copy()
    for given in (
        [planes],
        planes[None],
        [torch.tensor(planes)],
        torch.tensor(planes)[None],
        torch.tensor(RGB),
    ):
        np.testing.assert_array_equal(embed(given), embed(RGB))
    np.testing.assert_array_equal(embed([planes[::-1]], bgr=True), embed(RGB))
    assert len(embed(list(planes))) == 3 and len(embed(planes[:2])) == 2
    for lone in (planes, torch.tensor(planes)):
        with pytest.raises(InputError, match=r"channels-first.*\[array\]"):
            embed(lone)


def test_images_that_cannot_be_read_rightly_are_refused(embed, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(PATH.read_bytes()[:2000])
    with Image.open(tmp_path / "cut.jpg") as cut:
        for image, cause in (
            (Image.new("I;16", (32, 64), 4000), "8 bits"),
            (Image.new("F", (32, 64), 0.5), "8 bits"),
            (Image.new("RGB", (0, 0)), "shape"),
            (cut, "truncated"),
            (torch.rand(3, 64, 32), "uint8"),
            (np.zeros((8, 64, 32), np.uint8), r"\(8, 64, 32\)"),
        ):
            with pytest.raises(InputError, match=cause):
                embed([image])
