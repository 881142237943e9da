"""From footage and tracks to a dataset."""

import csv
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from support import STORED, cli

import reid_nas
from reid_nas.footage.crop_folder import CameraCrops
from reid_nas.footage.generated import generate_footage

WALK = [(frame, 1, 10 + 4 * frame, 20, 30, 70) for frame in range(1, 21)]


def colour(frame):
    return 10 * frame, 250 - 10 * frame, 40


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """Twenty frames of 240x120 at 10 a second. Each has its own colour, just where WALK's box is."""
    root = tmp_path_factory.mktemp("street")
    (root / "frames").mkdir()
    video = cv2.VideoWriter(str(root / "door.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (240, 120))
    for frame, _, x, y, width, height in WALK:
        image = np.zeros((120, 240, 3), np.uint8)
        image[y : y + height, x : x + width] = colour(frame)
        video.write(image[..., ::-1].copy())
        Image.fromarray(image).save(root / "frames" / f"shot{frame}.png")
    video.release()
    return root


@pytest.fixture
def cut(street, tmp_path):
    def run(rows, *words, source="door.avi", encoding="utf-8"):
        text = rows if isinstance(rows, str) else "".join(",".join(map(str, row)) + "\n" for row in rows)
        (tmp_path / "t.txt").write_bytes(text.encode(encoding))
        return cli(
            "crops",
            street / source,
            "--tracks",
            tmp_path / "t.txt",
            "--out",
            tmp_path / "out",
            "--json",
            *words,
        )

    return run


def listed(folder):
    with open(folder / "manifest.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.jpg")}


def dropped(outcome):
    return {why: count for why, count in outcome.json()["dropped"].items() if count}


@pytest.mark.parametrize(("source", "words"), [("door.avi", ()), ("frames", ("--fps", 10))])
@pytest.mark.parametrize("first", [1, 0])
def test_each_crop_is_its_box_in_its_frame(cut, tmp_path, source, words, first):
    result = cut([(frame - 1 + first, *rest) for frame, *rest in WALK[::-1]], *words, source=source).json()
    rows = listed(tmp_path / "out")
    assert list(rows[0]) == ["path", "track", "camid", "frame", "seconds"]
    assert [(int(r["frame"]), float(r["seconds"])) for r in rows] == [
        (n + 1, n / 10) for n in range(0, 20, 3)
    ]
    assert bool(result["warnings"]) == (first == 0)
    for row in rows:
        crop = np.asarray(Image.open(tmp_path / "out" / row["path"]))
        assert crop.shape == (70, 30, 3)
        assert crop[2:-2, 2:-2].mean((0, 1)) == pytest.approx(colour(int(row["frame"])), abs=4)


def test_every_box_is_kept_or_counted(cut):
    others = [
        (1, 2, 150, 10, 30, 70, 0, 1, 1),
        (1, 3, 190, 10, 30, 70, 1, 7, 1),
        (2, -1, 150, 10, 30, 70, 1, 1, 1),
        (2, 1, 190, 10, 30, 70, 1, 1, 1),
        (3, 4, 150, 10, 20, 49, 1, 1, 1),
        (3, 5, 225, 10, 30, 70, 1, 1, 1),
        (4, 6, 150, 10, 30, 70, 1, 1, 0.5),
        (4, 7, 30, 10, 30, 70, 1, 1, 1),
        (21, 1, 94, 20, 30, 70, 1, 1, 1),
    ]
    outcome = cut([(*row, 1, 1, 1) for row in WALK] + others)
    once = ("ignored", "other_class", "untracked", "repeated", "tiny", "cut_off", "past_end")
    assert dropped(outcome) == dict.fromkeys(once, 1) | {"covered": 2, "thinned": 13}
    assert (outcome.json()["boxes"], outcome.json()["crops"]) == (29, 7) and "4 tracks" in outcome.err


@pytest.mark.parametrize(
    ("person", "other", "lost"),
    [
        ((1, -1, -1, -1), (0, -1, -1, -1), {"ignored": 1}),
        ((1, -4.2, 0.1, 0), (1, 7, 0.1, 0), {}),
        ((0.9, 0, 0), (0.8, 1, 1), {"other_class": 1}),
        ((0, -1, -1, -1), (0, -1, -1, -1), {}),
    ],
    ids=["MOT15", "world coordinates", "COCO classes", "no scores"],
)
def test_the_later_columns_as_each_kind_of_file_means_them(cut, person, other, lost):
    rows = [(*row, *person) for row in WALK] + [(1, 2, 150, 10, 30, 70, *other)]
    assert dropped(cut(rows, "--every", 0)) == lost


def test_boxes_on_some_frames_only_are_thinned_alike(cut, tmp_path):
    cut([(frame, 1, 5 * frame, 20, 30, 70) for frame in range(3, 21, 3)])
    assert [row["frame"] for row in listed(tmp_path / "out")] == ["3", "6", "9", "12", "15", "18"]


def test_tracks_share_a_frame_even_where_one_gives_no_crop(cut, finished, tmp_path):
    tiny_at_first = [(frame, 2, 150, 20, 30, 70 if frame > 12 else 10) for frame in range(8, 21)]
    cut(WALK[:10] + tiny_at_first)
    assert reid_nas.link(finished, tmp_path / "out", tmp_path / "people.csv", threshold=-1)["people"] == 2


def test_someone_who_stands_still_is_thinned_further(cut, tmp_path):
    cut([(frame, 1, 100, 20, 30, 70) for frame in range(1, 21)])
    assert [row["frame"] for row in listed(tmp_path / "out")] == ["1", "19"]


@pytest.mark.parametrize(
    ("top", "line", "encoding"),
    [
        ("", "{0};{1};{2},0;{3};{4};{5}\r\n", "utf-16"),
        ("", "{0}.0  {1} {2}e0 {3} {4} {5} \r", "utf-8-sig"),
        ("Caméra 1\n\nID,Frame,w,h,x,y\n", '"{1}",{0},{4},{5},{2},{3},\n,,\n', "cp1252"),
    ],
)
def test_tracks_as_people_save_them(cut, tmp_path, top, line, encoding):
    def crops():
        return [
            (r["track"], r["frame"], (tmp_path / "out" / r["path"]).read_bytes())
            for r in listed(tmp_path / "out")
        ]

    cut(WALK)
    clean = crops()
    assert cut(top + "".join(line.format(*row) for row in WALK), "--replace", encoding=encoding).status == 0
    assert crops() == clean


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([(f, -1, *box) for f, _, *box in WALK], ["detections", "no track numbers"]),
        ([(f, t, 8 * x, 8 * y, 8 * w, 8 * h) for f, t, x, y, w, h in WALK], ["do not fit", "240x120"]),
        ([(f, t, x, y + 20, x + w, y + 20 + h) for f, t, x, y, w, h in WALK], ["corners"]),
        ([(f, t, x / 240, y / 120, w / 240, h / 120) for f, t, x, y, w, h in WALK], ["pixels"]),
        ([(2 * f, *rest) for f, *rest in WALK], ["do not fit", "frame 40", "frame 20"]),
        ([(*row[:5], 30) for row in WALK], ["20 tiny", "--min-height"]),
        ([*WALK, (20, 2, "nan", 1, 1, 1)], ["line 21"]),
        ("1;1;10,5;20;30;70\n2;1;1.100;20;30;70\n", ["line 2", "thousands"]),
        ("", ["no boxes"]),
    ],
)
def test_tracks_that_are_refused_leave_nothing(cut, tmp_path, rows, words):
    assert cut(rows).refused("t.txt", *words)
    assert not files_in(tmp_path) and not (tmp_path / "out" / "manifest.csv").exists()


def test_a_sequence_is_read_by_its_seqinfo(cut, street, tmp_path):
    assert cut(WALK, source="frames").refused("--fps")
    assert cut(WALK, source=tmp_path / "t.txt").refused("not a video")
    sequence = tmp_path / "MOT-02"
    (sequence / "pictures").mkdir(parents=True)
    for frame in (street / "frames").iterdir():
        (sequence / "pictures" / frame.name).write_bytes(frame.read_bytes())
    info = "[Sequence]\nimDir=pictures\nframeRate=4\nimWidth={}\nimHeight=120\n"
    (sequence / "seqinfo.ini").write_text(info.format(480))
    assert cut(WALK, source=sequence).refused("480x120", "240x120")
    (sequence / "seqinfo.ini").write_text(info.format(240))
    assert cut(WALK, source=sequence).json()["cameras"] == ["MOT-02"]
    assert listed(tmp_path / "out")[-1]["seconds"] == "4.75"
    (sequence / "pictures" / "shot7.png").unlink()
    assert cut(WALK, source=sequence).refused("shot6.png", "missing")


def test_cameras_add_up_and_none_is_doubled(cut, tmp_path):
    out = tmp_path / "out"
    for camera in ("=../door", "hall", "=../door"):
        assert cut(WALK, "--camera", camera).status == 0
    assert sorted(row["camid"] for row in listed(out)) == ["'=../door"] * 7 + ["hall"] * 7
    assert cut(WALK[:15], "--camera", "hall").refused("--replace") and len(listed(out)) == 14
    assert cut(WALK[:15], "--camera", "hall", "--replace").status == 0
    assert len(listed(out)) == 12 and files_in(out) == {row["path"] for row in listed(out)}
    (out / "manifest.csv").write_text("path,pid\na.jpg,1\n")
    assert cut(WALK).refused("another --out")


def test_an_interrupted_run_loses_nothing(cut, street, tmp_path, monkeypatch):
    out, saved, save = tmp_path / "out", [], CameraCrops.save
    cut(WALK[:15])
    before = listed(out)
    (tmp_path / "all.txt").write_text("".join(",".join(map(str, row)) + "\n" for row in WALK))

    def interrupted(self, track, frame, image):
        saved.append(frame)
        if len(saved) == 4:
            raise KeyboardInterrupt
        save(self, track, frame, image)

    monkeypatch.setattr(CameraCrops, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reid_nas.crops(street / "door.avi", tmp_path / "all.txt", out, replace=True)
    assert listed(out) == before and files_in(out) > {row["path"] for row in before}
    reid_nas.crops(street / "door.avi", tmp_path / "all.txt", out, replace=True)
    assert saved == [1, 4, 7, 10, 10, 13, 16, 19] and len(listed(out)) == len(files_in(out)) == 7


def test_the_demo_is_a_dataset_that_is_scored_with_a_gap(tmp_path, monkeypatch):
    recordings = generate_footage(tmp_path / "footage", people=3)
    monkeypatch.setattr("reid_nas.jobs.crops.demo_footage", lambda: recordings)
    assert "12 tracks" in cli("crops", "demo", "--out", tmp_path / "site").out
    rows = listed(tmp_path / "site")
    assert len({(row["camid"], row["frame"]) for row in rows}) < len(rows)
    found = cli("data", tmp_path / "site", "--json").json()
    assert found["generated"] and found["tracks"] and not found["problems"]
    scored = ("evaluate", STORED / "v1" / "finished", "--data", tmp_path / "site")
    assert "within 2 seconds" in cli(*scored).out
    assert cli(*scored, "evaluation.min_gap_seconds=60").refused("60 seconds")


def test_crops_does_not_wait_for_torch():
    code = "import sys, reid_nas.cli.crops, reid_nas.jobs.crops; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
