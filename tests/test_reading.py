"""Pixels, text and the decoded store, read rightly and no more often than needed."""

import json
import os
import tracemalloc
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import SIZE

from reid_nas import InputError
from reid_nas.config import DataConfig
from reid_nas.data import files, images
from reid_nas.data.batches import IdentitySampler
from reid_nas.data.dataset import Crop
from reid_nas.data.images import read_image
from reid_nas.data.inputs import fingerprint, fingerprints, open_inputs
from reid_nas.data.store import decoded
from reid_nas.data.training_set import TrainingSet
from reid_nas.system.files import read_text
from reid_nas.system.parsing import read_mapping

RAMP = np.linspace(0, 255, 32 * 16 * 3).round().reshape(32, 16, 3).astype(np.uint8)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    ("suffix", "kind", "white"),
    [
        *(("png", np.uint16, white) for white in (255, 1023, 4095, 65535)),
        *(("tif", np.float32, white) for white in (1, 255)),
        ("tif", np.uint16, 4095),
        ("pnm", np.uint16, 1023),
    ],
)
def test_deep_images_keep_their_brightness(tmp_path, suffix, kind, white, grey):
    path, expected = str(tmp_path / f"a.{suffix}"), RAMP[:, :, [2, 2, 2]] if grey else RAMP
    samples = (expected / 255 * white).astype(kind)
    uncompressed = [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == "tif")
    cv2.imwrite(path, samples[:, :, 0] if grey else samples[:, :, ::-1], uncompressed)
    np.testing.assert_allclose(read_image(path).astype(int), expected, atol=1)


@pytest.mark.parametrize("values", [(-2.1, 2.6), (0, np.nan), (0, 1e6)])
def test_floats_that_are_not_light_are_refused(tmp_path, values):
    Image.fromarray(np.float32([values])).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif.*8 bits"):
        read_image(str(tmp_path / "a.tif"))


def test_the_pixel_limit_holds_for_floats_in_colour(tmp_path, monkeypatch):
    cv2.imwrite(str(tmp_path / "a.tif"), np.float32(RAMP), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match="limit of 100 pixels"):
        read_image(str(tmp_path / "a.tif"))


def test_an_avif_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RAMP).rotate(90, expand=True).save(tmp_path / "a.avif", exif=exif, quality=100)
    np.testing.assert_allclose(read_image(str(tmp_path / "a.avif")).astype(int), RAMP, atol=4)


@pytest.mark.parametrize("damage", ["zeros", "one bit", "empty", "another store"])
def test_a_damaged_store_is_made_again(people, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("REID_NAS_CACHE", str(tmp_path))
    paths = sorted(map(str, people.glob("query/*")))[:4]
    expected = decoded(paths, SIZE).copy()
    (store,) = tmp_path.glob("*/*.u8")
    decoded(paths[::-1], SIZE)
    (other,), raw = set(tmp_path.glob("*/*.u8")) - {store}, store.read_bytes()
    wrong = {"zeros": bytes(len(raw)), "one bit": bytes([raw[0] ^ 1]) + raw[1:], "empty": b""}
    store.write_bytes(wrong.get(damage, other.read_bytes()))
    np.testing.assert_array_equal(decoded(paths, SIZE), expected)


def test_a_start_reads_each_file_once(people, monkeypatch, tmp_path):
    monkeypatch.setenv("REID_NAS_CACHE", str(tmp_path))
    reads = Counter()
    monkeypatch.setattr(files, "read_bytes", lambda path: reads.update([path]) or Path(path).read_bytes())
    for _ in ("first", "later"):
        reads.clear()
        monkeypatch.setattr(files, "_checksums", {})
        monkeypatch.setattr(files, "_kept", {})
        inputs = open_inputs(DataConfig(sources=[str(people)]))
        fingerprints(inputs)
        TrainingSet.join(inputs.sources, SIZE)
        assert list(reads.values()) == [1] * 168


def test_a_fingerprint_is_the_first_releases(tmp_path):
    (tmp_path / "a").write_bytes(b"pixels")
    crops = [Crop(str(tmp_path / "a"), "0001", "2"), Crop(str(tmp_path / "missing"), "Zoë", "")]
    assert fingerprint(crops) == "2 images, 2177ff04d1d8"


def test_one_person_with_most_images_fills_no_batch_alone():
    pids = np.repeat(np.arange(21), [1440, *[8] * 20])
    sampler = IdentitySampler(pids, 16, 4, ranks=1, seed=[0])
    batches = np.array([sampler.batch(step) for step in range(400)])
    assert min(len(set(batch)) for batch in pids[batches]) > 1
    assert 0.2 < (pids[batches] == 0).mean() < 0.27
    assert len(set(batches[pids[batches] == 0])) > 720


def test_ordinary_batches_are_the_first_releases():
    sampler = IdentitySampler(np.repeat(np.arange(12), [2, 30, *range(5, 15)]), 8, 4, ranks=1, seed=[0])
    assert sampler.batch(20).tolist() == [66, 63, 62, 59, 4, 20, 23, 9]


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)))
@given(
    st.text("ab,;\r\n\x1b\xa0éÃ©ß€“½÷¤Жא张😀"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
)
@example("é", "utf-8")
@example("€ ½ ÷ ¤¦§ ß", "utf-8")
@example("€ ½ ÷ ¤¦§ ß", "cp1252")
@example("# coding: latin-1\nZoë", "utf-8")
def test_any_text_is_read_as_it_was_saved(tmp_path, text, encoding):
    # A lone é shows that cp1252 is not UTF-8.
    text = "a" + text + ("é." if encoding == "cp1252" else ".")
    raw = text.encode(encoding, "ignore")
    (tmp_path / "a.txt").write_bytes(raw)
    assert read_text(tmp_path / "a.txt", 10_000) == raw.decode(encoding)


@pytest.mark.parametrize("raw", [b"a\0b\0", b"\x81\x8d", b"\xff\xfe\x00"])
def test_what_is_not_text_is_refused(tmp_path, raw):
    (tmp_path / "a.txt").write_bytes(raw)
    with pytest.raises(InputError, match="UTF-8"):
        read_text(tmp_path / "a.txt", 100)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with open(tmp_path / "m.csv", "wb") as file:
        file.truncate(20_000_001)
    tracemalloc.start()
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(tmp_path / "m.csv", 20_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_json_has_the_limits_of_yaml(tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps({"train": {"milestones": [1] * 100_000}}))
    with pytest.raises(InputError, match="100,000 values"):
        read_mapping(path)
    assert read_mapping(path, max_bytes=50_000_000)["train"]
    path.write_text('{"a":' * 40 + "1" + "}" * 40)
    with pytest.raises(InputError, match="32 deep"):
        read_mapping(path)
