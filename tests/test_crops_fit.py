"""Each crop shows its own person, whatever is wrong with the tracks or the video."""

import csv
import re
import struct

import cv2
import numpy as np
import pytest
from support import cli

WIDTH, HEIGHT, COUNT = 320, 210, 90
COLOURS = {1: (20, 20, 230), 2: (20, 220, 20), 3: (230, 20, 20)}
WALKS = np.array(
    [
        (frame, track, left + speed * frame + 4 * np.sin(frame / 5 + track), top, 20, 54)
        for frame in range(1, COUNT + 1)
        for track, left, speed, top in ((1, 10, 3, 4), (2, 280, -2.5, 68), (3, 40, 2, 140))
    ]
).round()
GROUND = cv2.resize(np.random.default_rng(0).integers(70, 170, (20, 60, 3), np.uint8), (2 * WIDTH, HEIGHT))


def film(path, rows=WALKS, pan=0, turns=0):
    size = (HEIGHT, WIDTH) if turns % 2 else (WIDTH, HEIGHT)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, size)
    for frame in range(1, COUNT + 1):
        image = GROUND[:, pan * frame :][:, :WIDTH].copy()
        for _, track, x, y, width, height in rows[rows[:, 0] == frame].astype(int):
            image[y : y + height, x : x + width] = COLOURS[track]
        video.write(np.rot90(image, turns).copy())
    video.release()
    return path


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return film(tmp_path_factory.mktemp("fit") / "cam.mp4")


@pytest.fixture
def cut(tmp_path):
    def run(video, rows, *words):
        np.savetxt(tmp_path / "t.txt", rows, "%g", ",")
        return cli(
            "crops", video, "--tracks", tmp_path / "t.txt", "--out", tmp_path / "out", "--json", *words
        )

    return run


def pure_rows(folder):
    """Return the manifest's rows, having checked that each crop is its own person from side to side."""
    with open(folder / "manifest.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        crop = cv2.imread(str(folder / row["path"])).astype(int)
        assert (abs(crop - COLOURS[int(row["track"])]).max(2) < 70).mean() > 0.93, row
    assert {row["track"] for row in rows} == {"1", "2", "3"}
    return rows


def changed(change, kept=lambda frame: True):
    return [change(*row) for row in WALKS if kept(row[0])]


FAULTS = {
    "--scale 1.5": WALKS / (1, 1, 1.5, 1.5, 1.5, 1.5),
    "--scale 0.5,0.4375": WALKS * (1, 1, 2, 480 / HEIGHT, 2, 480 / HEIGHT),
    "--boxes centres": changed(lambda f, t, x, y, w, h: (f, t, x + w / 2, y + h / 2, w, h)),
    "--boxes corners": changed(lambda f, t, x, y, w, h: (f, t, x, y, x + w, y + h)),
    "--stride 2": changed(lambda f, *rest: ((f + 1) / 2, *rest), lambda f: f % 2),
    "--stride 3 --first-frame 3": changed(lambda f, *rest: (f / 3, *rest), lambda f: f % 3 == 0),
    "--first-frame 38": changed(lambda f, *rest: (f - 37, *rest), lambda f: f > 37),
    "--first-frame -3": changed(lambda f, *rest: (f + 4, *rest)),
    "--boxes corners --scale 2": changed(
        lambda f, t, x, y, w, h: (f, t, x / 2, y / 2, x / 2 + 10, y / 2 + 27)
    ),
    "--boxes centres --first-frame -3": changed(lambda f, t, x, y, w, h: (f + 4, t, x + 10, y + 27, w, h)),
}


@pytest.mark.parametrize("options", FAULTS)
def test_tracks_that_do_not_fit_are_mended_as_the_named_options_would(cut, video, tmp_path, options):
    (warning,) = cut(video, FAULTS[options]).json()["warnings"]
    assert " ".join(re.findall(r"\((--.*?)\)", warning)) == options
    mended = [row["frame"] for row in pure_rows(tmp_path / "out")]
    assert not cut(video, FAULTS[options], "--replace", *options.split()).json()["warnings"]
    assert [row["frame"] for row in pure_rows(tmp_path / "out")] == mended


@pytest.mark.parametrize(("turns", "matrix"), [(1, (0, 1, -1, 0)), (2, (-1, 0, 0, -1)), (3, (0, -1, 1, 0))])
def test_tracks_of_a_phone_video_as_it_is_stored_are_turned(cut, tmp_path, turns, matrix):
    rows, size = WALKS, (WIDTH, HEIGHT)
    for _ in range(turns):
        rows, size = [(f, t, y, size[0] - x - w, h, w) for f, t, x, y, w, h in rows], size[::-1]
    phone = film(tmp_path / "phone.mp4", turns=turns)
    content, (a, b, c, d) = bytearray(phone.read_bytes()), (n << 16 for n in matrix)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    phone.write_bytes(content)
    assert cut(phone, rows).json()["reading"]["rotate"] == 90 * turns
    pure_rows(tmp_path / "out")


STANDING = np.array([(f, t, 290 - 10 * t - 2 * f, 70 * t - 65, 20, 54) for f, t, *_ in WALKS])
FOLLOWED = np.array([(f, t, 80 * t, 70 * t - 65, 20, 54) for f, t, *_ in WALKS])


@pytest.mark.parametrize(("rows", "pan"), [(WALKS, 0), (WALKS, 3), (STANDING, 2), (FOLLOWED, 3)])
def test_true_tracks_are_taken_as_written_though_the_camera_moves(cut, tmp_path, rows, pan):
    result = cut(film(tmp_path / "cam.mp4", rows, pan), rows).json()
    assert not result["warnings"] and result["confirmed"] == (rows is WALKS)
    pure_rows(tmp_path / "out")


def test_another_clips_tracks_are_refused_unless_unchecked(cut, video, tmp_path):
    other = changed(lambda f, t, x, y, w, h: (f, t, 150 + 100 * np.sin(f / 9 + t), 40 * t, w, h))
    assert cut(video, other).refused("do not fit", "another clip", "--no-check")
    assert cut(video, WALKS, "--scale", 0.8).refused("do not fit")
    assert not list(tmp_path.rglob("*.jpg"))
    assert not cut(video, other, "--no-check").json()["confirmed"]


@pytest.mark.parametrize("lost", [4, 12])
def test_tracks_that_part_from_the_footage_later_are_refused(cut, video, tmp_path, lost):
    rows = changed(lambda f, *rest: (f if f < 50 else f - lost, *rest), lambda f: not 50 - lost <= f < 50)
    assert cut(video, rows).refused("do not fit", "frames lost") and not list(tmp_path.rglob("*.jpg"))


def test_frame_numbers_survive_a_damaged_stretch(cut, video, tmp_path):
    content = bytearray(video.read_bytes())
    starts = [found.start() for found in re.finditer(b"\0\0\1\xb6", content)]
    content[starts[27] : starts[31]] = bytes(starts[31] - starts[27])
    (tmp_path / "damaged.mp4").write_bytes(content)
    result = cut(tmp_path / "damaged.mp4", WALKS, "--every", 0).json()
    frames = {int(row["frame"]): float(row["seconds"]) for row in pure_rows(tmp_path / "out")}
    lost = sorted(set(range(1, COUNT + 1)) - set(frames))
    assert lost == list(range(28, lost[-1] + 1)) and 31 <= lost[-1] < 44
    assert result["dropped"]["damaged"] == 3 * len(lost) and "from 28" in result["warnings"][0]
    assert frames == {frame: pytest.approx((frame - 1) / 10) for frame in frames}


def test_times_are_the_frames_own_stamps(cut, tmp_path):
    content = bytearray(film(tmp_path / "cam.mkv").read_bytes())
    clusters = list(re.finditer(b"\x1f\x43\xb6\x75.{1,14}?\xe7\x82", content, re.S))
    stamps = [struct.unpack_from(">H", content, found.end())[0] for found in clusters]
    pause = len(clusters) // 2  # Matroska stamps each cluster of frames in milliseconds
    for found, stamp in zip(clusters[pause:], stamps[pause:], strict=True):
        struct.pack_into(">H", content, found.end(), stamp + 30_000)
    (tmp_path / "cam.mkv").write_bytes(content)
    cut(tmp_path / "cam.mkv", WALKS, "--every", 0)
    for row in pure_rows(tmp_path / "out"):
        steady = (int(row["frame"]) - 1) / 10
        assert float(row["seconds"]) == pytest.approx(steady + 30 * (1000 * steady >= stamps[pause] - 1))
