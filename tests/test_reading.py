"""Pixels, text and the decoded store, read rightly and no more often than needed."""

import json
import os
import pickle
import tracemalloc
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import SIZE, STORED

import reid_nas
from reid_nas import Embedder, InputError, inspect_data, query
from reid_nas.config import DataConfig
from reid_nas.data import files, images
from reid_nas.data.batches import IdentitySampler
from reid_nas.data.dataset import Crop, DataVersion
from reid_nas.data.images import read_image
from reid_nas.data.inputs import fingerprint, fingerprints, open_inputs
from reid_nas.data.manifest import number_of
from reid_nas.data.store import decoded
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.file import load_model, save_model
from reid_nas.system.files import read_text
from reid_nas.system.parsing import read_mapping

RAMP = np.linspace(0, 255, 32 * 16 * 3).round().reshape(32, 16, 3).astype(np.uint8)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    ("suffix", "kind", "white"),
    [
        *((suffix, np.uint16, 65535) for suffix in ("png", "tif", "pnm")),
        *(("tif", np.float32, white) for white in (1, 255)),
    ],
)
def test_deep_images_keep_their_brightness(tmp_path, suffix, kind, white, grey):
    path, expected = str(tmp_path / f"a.{suffix}"), RAMP[:, :, [2, 2, 2]] if grey else RAMP
    samples = (expected / 255 * white).astype(kind)
    uncompressed = [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == "tif")
    cv2.imwrite(path, samples[:, :, 0] if grey else samples[:, :, ::-1], uncompressed)
    np.testing.assert_allclose(read_image(path).astype(int), expected, atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("peak", [3000, 4095, 4096, 65535])
def test_a_16_bit_pixel_has_one_value_whatever_its_neighbours(tmp_path, suffix, peak):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), np.uint16([[3000, peak]]))
    assert read_image(str(tmp_path / f"a.{suffix}"))[0, 0].tolist() == [3000 // 256] * 3


@pytest.mark.parametrize(("magic", "channels"), [(b"P5", 1), (b"P6", 3)])
def test_a_depth_that_the_file_declares_is_followed(tmp_path, magic, channels):
    (tmp_path / "a.pnm").write_bytes(
        magic + b" 2 1 1023 " + np.repeat([100, 400], channels).astype(">u2").tobytes()
    )
    assert read_image(str(tmp_path / "a.pnm"))[0].tolist() == [[25] * 3, [100] * 3]


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_files_are_read_at_the_depth_of_their_whole_dataset(tmp_path, bits):
    def saved(folder, kind, gain):
        (tmp_path / folder).mkdir()
        for n in range(8):
            samples = (RAMP // (1 if n == 7 else 16) + n % 7).astype(kind) * gain
            cv2.imwrite(str(tmp_path / folder / f"{n // 2}_c{n % 2}.png"), samples)
        return tmp_path / folder

    def pixels(folder):
        crops = pickle.loads(pickle.dumps(open_inputs(DataConfig(sources=str(folder))).sources[0].crops))
        return decoded([crop.path for crop in crops], SIZE)

    def cosines(folder):
        found = query(STORED / "v1/finished/model.onnx", f"{folder}/0_c0.png", folder)["matches"]
        return {Path(match["path"]).name: match["cosine"] for match in found}

    plain, deep = saved("plain", np.uint8, 1), saved("deep", np.uint16, 2 ** (bits - 8))
    for _ in ("first", "from the cache"):
        np.testing.assert_array_equal(pixels(deep), pixels(plain))
    assert cosines(deep) == cosines(plain)


def thermal(root, people, black=51_200, gain=4):
    """The test people in grey, in 8 bits and as a thermal camera's narrow band of 16."""
    for path in [*people.glob("query/*"), *people.glob("bounding_box_test/*")]:
        grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        grey[:3, :3], grey[-3:, -3:] = 0, 255
        for name, samples in (("plain", grey), ("deep", black + gain * grey.astype(np.uint16))):
            (root / name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(root / name / f"{path.stem}.png"), samples)
    return root / "plain", root / "deep"


def training_images(folder, **options):
    inputs = open_inputs(DataConfig(sources=str(folder)), **options)
    return inputs, [read_image(crop.path).astype(int) for crop in inputs.sources[0].train]


@pytest.mark.parametrize(("black", "gain"), [(51_200, 4), (7_000, 2), (64, 64)])
def test_a_band_of_16_bit_values_is_stretched_whatever_its_dead_pixels(people, tmp_path, black, gain):
    plain, deep = thermal(tmp_path, people, black, gain)
    for path in deep.iterdir():
        samples = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        samples[40, 20], samples[50, 20] = 1, 65535
        cv2.imwrite(str(path), samples)
    (inputs, found), (plain_inputs, wanted) = training_images(deep), training_images(plain)
    assert np.abs(np.delete(np.subtract(found, wanted), [40, 50], axis=1)).max() == 0
    assert inputs.levels.span == 256 * gain and plain_inputs.levels is None


def test_a_run_of_an_earlier_release_keeps_its_16_bit_pixels(people, tmp_path):
    _, deep = thermal(tmp_path, people)
    _, found = training_images(deep, begun={"source 1 train": "1 images, 0123456789ab"})
    assert np.unique(found).tolist() == [200, 201, 202, 203]


def test_a_model_reads_16_bit_files_by_its_levels_unless_they_are_another_cameras(people, tmp_path, caplog):
    plain, deep = thermal(tmp_path, people)
    network = load_model(STORED / "v1/finished")[0]
    network.levels = training_images(deep)[0].levels
    save_model(network, model := tmp_path / "m.safetensors")
    embed, name = Embedder.load(model), next(deep.iterdir()).name
    dim = cv2.imread(str(plain / name), cv2.IMREAD_GRAYSCALE) // 2  # by its own levels it would be brightened
    cv2.imwrite(str(tmp_path / "dim.png"), samples := 51_200 + 4 * dim.astype(np.uint16))
    assert embed.levels == (51_199, 52_222)
    for image in (tmp_path / "dim.png", samples, Image.fromarray(samples)):
        np.testing.assert_array_equal(embed(image), embed(dim))
    reid_nas.embed(model, tmp_path / "dim.png", tmp_path / "e.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "e.npz")["features"], embed(dim))
    assert "blank" not in caplog.text

    other = thermal(tmp_path / "other", people, black=7_000)[1]
    for folder in (plain, other):
        reid_nas.embed(model, folder, tmp_path / f"{folder.name}.npz")
    np.testing.assert_array_equal(*(np.load(tmp_path / f"{n}.npz")["features"] for n in ("plain", "deep")))
    embed(other / name)
    assert "almost blank" in caplog.text


@pytest.mark.parametrize("values", [(-2.1, 2.6), (0, 3), (0, np.nan), (0, 1e6), (290, 310)])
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


@pytest.mark.parametrize("change", ["deleted", "blacked out", "unknown", "nothing"])
def test_decoded_copies_go_with_their_source(people, own_people, tmp_path, monkeypatch, change):
    monkeypatch.setenv("REID_NAS_CACHE", str(tmp_path))
    decoded(sorted(map(str, people.glob("query/*")))[:2], SIZE)
    (tmp_path / "decoded/mine.json").write_text("{}")
    others, paths = set(tmp_path.glob("decoded/*")), sorted(map(str, own_people.glob("query/*")))
    decoded(paths, SIZE)
    own = set(tmp_path.glob("decoded/*")) - others
    if change == "deleted":
        os.remove(paths[5])
    elif change == "blacked out":
        cv2.imwrite(paths[5], RAMP * 0)
    elif change == "unknown":
        next(path for path in own if path.suffix == ".json").unlink()
    inspect_data(people)
    assert own and set(tmp_path.glob("decoded/*")) == (others | own if change == "nothing" else others)


@pytest.mark.parametrize(
    "index",
    [
        3,
        -1,
        np.int64(2),
        slice(2, 5),
        np.array([4, 0, 4]),
        np.zeros(0, int),
        np.s_[1, 2:9, :5],
        np.s_[[1, 2], 3],
    ],
)
def test_a_large_set_is_indexed_like_an_array(people, monkeypatch, index):
    paths = sorted(map(str, people.glob("query/*")))
    whole = decoded(paths, SIZE)
    monkeypatch.setattr(files, "LARGE_SET", 10)
    lazy = decoded(paths, SIZE)
    assert not isinstance(lazy, np.ndarray) and (lazy.shape, len(lazy)) == (whole.shape, len(whole))
    np.testing.assert_array_equal(lazy[index], whole[index], strict=True)


def test_of_a_large_site_only_a_sample_and_what_is_drawn_are_read(own_people, tmp_path, monkeypatch):
    paths = sorted(own_people.glob("bounding_box_train/*"))
    (tmp_path / "m.csv").write_text(
        "path,track\n" + "".join(f"{path},{n // 6}\n" for n, path in enumerate(paths))
    )
    read = set()
    monkeypatch.setenv("REID_NAS_CACHE", str(tmp_path))
    monkeypatch.setattr(files, "LARGE_SET", 100)
    monkeypatch.setattr(files, "_SAMPLE_SIZE", 10)
    monkeypatch.setattr(files, "read_bytes", lambda path: read.add(path) or Path(path).read_bytes())
    inputs = open_inputs(DataConfig(sources=str(tmp_path / "m.csv")), of_a_site=True)
    fingerprints(inputs)
    assert TrainingSet.join(inputs.sources, SIZE).images[np.array([1, 2])].shape == (2, *SIZE, 3)
    assert len(read) == 12 and not list(tmp_path.glob("*/*.u8"))

    paths[1].write_bytes(b"damaged")
    with pytest.raises(InputError, match=f"{paths[1].name}.*skip_unreadable"):
        TrainingSet.join(inputs.sources, SIZE).images[1]
    skipping = open_inputs(DataConfig(sources=str(tmp_path / "m.csv"), skip_unreadable=True), of_a_site=True)
    assert len(skipping.sources[0].train) == 119


def test_work_on_several_threads_keeps_its_order(monkeypatch):
    monkeypatch.setattr(images, "_ITEMS_AHEAD", 10)
    torch.set_num_threads(2)
    assert list(images.in_parallel(str, range(100), chunk=3)) == [*map(str, range(100))]
    assert torch.get_num_threads() == 2


def test_a_start_reads_each_file_once(people, monkeypatch, tmp_path):
    monkeypatch.setenv("REID_NAS_CACHE", str(tmp_path))
    reads = Counter()
    monkeypatch.setattr(files, "read_bytes", lambda path: reads.update([path]) or Path(path).read_bytes())
    for _ in ("first", "later"):
        reads.clear()
        monkeypatch.setattr(files, "_checksums", {})
        monkeypatch.setattr(files, "_cached_bytes", {})
        inputs = open_inputs(DataConfig(sources=[str(people)]))
        fingerprints(inputs)
        TrainingSet.join(inputs.sources, SIZE)
        assert list(reads.values()) == [1] * 168


def test_a_fingerprint_is_the_first_releases(tmp_path):
    (tmp_path / "a").write_bytes(b"pixels")
    crops = [Crop(str(tmp_path / "a"), "0001", "2"), Crop(str(tmp_path / "missing"), "Zoë", "")]
    assert fingerprint(crops, DataVersion.CRC) == "2 images, 2177ff04d1d8"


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
    st.text("ab,;\r\n\xa0éÃ©ß€“½÷¤Жא张😀"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example("é", "utf-8")
@example("€ ½ ÷ ¤¦§ ß", "utf-8")
@example("€ ½ ÷ ß Conceição Größe Pääovi «\xa0Entrée\xa0»", "cp1252")
@example("é", "cp1252")
@example("# coding: latin-1\nZoë", "utf-8")
def test_any_text_is_read_as_it_was_saved(tmp_path, text, encoding):
    raw = f"a{text}.".encode(encoding)
    (tmp_path / "a.txt").write_bytes(raw)
    assert read_text(tmp_path / "a.txt", 10_000) == raw.decode(encoding)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "Zoë Søren Hélène Núñez Anaïs João Straße O\u2019Neil"),
        ("cp1252", "Tür_Süd"),
        ("gbk", "张伟 王芳 李娜 刘洋 陈静 东门入口 停车场"),
        ("cp932", "田中 佐藤 入口カメラ 駐車場"),
        ("cp949", "김민수 이서연 정문 주차장"),
        ("big5", "張偉 陳靜 東門入口 停車場"),
    ],
)
def test_a_code_page_is_read_and_named(tmp_path, caplog, encoding, names):
    text = "path,pid\r\n" + "".join(f"img/{n}.png,{name}\r\n" for n, name in enumerate(names.split() * 4))
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "m.csv", 10_000) == text and "m.csv is read as" in caplog.text


def test_a_late_name_decides_the_encoding_too(tmp_path):
    text = "img/1.png,1\n" * 100_000 + "img/2.png,张伟\n"
    (tmp_path / "m.csv").write_bytes(text.encode() + b"\x1a")
    assert read_text(tmp_path / "m.csv", 10**7) == text


@given(st.floats(allow_nan=False, allow_infinity=False))
@example(1e-10)
def test_any_number_is_read_as_it_was_written(number):
    assert number_of(repr(number)) == number_of(repr(number).replace(".", ","), ";") == number


@pytest.mark.parametrize("cell", ["", "nan", "inf", "1e999", "1,250", "1,2,3", "1.2,3", "0:03", "12 px"])
def test_what_is_no_plain_number_is_nan(cell):
    assert np.isnan(number_of(cell))


@pytest.mark.parametrize("raw", [b"a\0b\0", b"\x81", b"a,b\n" * 20 + b"\0", b"\xff\xfe\x00"])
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
