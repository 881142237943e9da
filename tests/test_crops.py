"""From footage and tracks to a dataset."""

import csv
import os
import shutil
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
    once = ("ignored", "other_class", "untracked", "tiny", "cut_off", "past_end")
    assert dropped(outcome) == dict.fromkeys(once, 1) | {"repeated": 2, "covered": 2, "thinned": 12}
    assert (outcome.json()["boxes"], outcome.json()["crops"]) == (29, 7) and "4 tracks" in outcome.err


@pytest.mark.parametrize(
    ("person", "other", "lost"),
    [
        ((1, -1, -1, -1), (0, -1, -1, -1), {"ignored": 1}),
        ((1, -4.2, 0.1, 0), (1, 7, 0.1, 0), {}),
        ((0.9, 0, 0), (0.8, 1, 1), {"other_class": 1}),
        ((1, 1, 0, 0), (1, 4, 0, 1), {"other_class": 1}),
        ((0, -1, -1, -1), (0, -1, -1, -1), {}),
    ],
    ids=["MOT15", "world coordinates", "COCO classes", "VisDrone", "no scores"],
)
def test_the_later_columns_as_each_kind_of_file_means_them(cut, person, other, lost):
    rows = [(*row, *person) for row in WALK] + [(1, 2, 150, 10, 30, 70, *other)]
    assert dropped(cut(rows, "--every", 0)) == lost


def test_a_column_that_is_named_visibility_counts_without_classes(cut):
    rows = [("frame", "id", "x", "y", "w", "h", "visibility"), *((*row, row[0] / 20) for row in WALK)]
    assert dropped(cut(rows, "--every", 0)) == {"covered": 13}


def test_frames_of_12_bits_give_the_same_crops(cut, street, tmp_path):
    deep = tmp_path / "deep"
    deep.mkdir()
    for frame in (street / "frames").iterdir():
        cv2.imwrite(str(deep / frame.name), cv2.imread(str(frame)).astype(np.uint16) * 16)
    cut(WALK, "--fps", 10, source="frames")
    cut(WALK, "--fps", 10, source=deep)
    both = crops_in(tmp_path / "out")
    assert len(both) == 14 and both[:7] == both[7:]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_video_whose_name_is_not_utf8_is_read(cut, street, tmp_path):
    video = shutil.copy(street / "door.avi", tmp_path / os.fsdecode(b"\xca\xfd.avi"))
    assert cut(WALK, "--camera", "door", source=video).json()["crops"] == 7


def test_boxes_on_some_frames_only_are_thinned_alike(cut, tmp_path):
    cut([(frame, 1, 5 * frame, 20, 30, 70) for frame in range(3, 21, 3)])
    assert [row["frame"] for row in listed(tmp_path / "out")] == ["3", "6", "9", "12", "15", "18"]


def test_the_preview_shows_the_boxes_on_their_frames(cut):
    preview = np.asarray(Image.open(cut(WALK).json()["previews"][0]))
    assert preview.shape == (4 * 120, 240, 3)
    assert tuple(preview[60, 14]) == (0, 255, 0) and preview[60, 30] == pytest.approx(colour(1), abs=8)


def test_tracks_share_a_frame_even_where_one_gives_no_crop(cut, tmp_path):
    tiny_at_first = [(frame, 2, 150, 20, 30, 70 if frame > 12 else 10) for frame in range(8, 21)]
    cut(WALK[:10] + tiny_at_first)
    model = STORED / "v1/finished/model.onnx"
    assert reid_nas.link(model, tmp_path / "out", tmp_path / "people.csv", threshold=-1)["people"] == 2


def test_someone_who_stands_still_is_thinned_further(cut, tmp_path):
    cut([(frame, 1, 100, 20, 30, 70) for frame in range(1, 21)])
    assert [row["frame"] for row in listed(tmp_path / "out")] == ["1", "19"]


@pytest.mark.parametrize(
    ("top", "line", "encoding"),
    [
        ("", "{0};{1};{2},0;{3};{4};{5}\r\n", "utf-16"),
        ("# a comment\n", "{0},{1},{2},{3},{4},{5}\n#{0},9,{2},{3},{4},{5}\n# NOTE!\n", "utf-8"),
        ("", "{0}.0  {1} {2}e0 {3} {4} {5} \r", "utf-8-sig"),
        ("Caméra 1\n\nID,Frame,w,h,x,y\n", '"{1}",{0},{4},{5},{2},{3},\n,,\n', "cp1252"),
    ],
)
def test_tracks_as_people_save_them(cut, tmp_path, top, line, encoding):
    cut(WALK)
    clean = crops_in(tmp_path / "out")
    assert cut(top + "".join(line.format(*row) for row in WALK), "--replace", encoding=encoding).status == 0
    assert crops_in(tmp_path / "out") == clean


def cvat(folder):
    (folder / "labels.txt").write_text("pole\nPerson\n")
    return [(*row, 1, 2, 1) for row in WALK] + [(1, 2, 150, 10, 30, 70, 1, 1, 1)]


def supervision(folder):
    lines = [f"{x},{y},{x + w},{y + h},3,0.9,{t},person,{f - 1}\n" for f, t, x, y, w, h in WALK]
    header = "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_index\n"
    return header + "".join(lines) + "150,10,180,80,0,0.9,2,pole,0\n"


def classes_by_name(folder, title="class_name"):
    lines = [f"{f},{t},{x},{y},{w},{h},person\n" for f, t, x, y, w, h in WALK]
    return f"frame,id,x,y,w,h,{title}\n1,2,150,10,30,70,pole\n" + "".join(lines)


def classes_as_text(folder):
    return classes_by_name(folder, "class")


def deepstream(folder):
    return [*WALK, (1, 2**64 - 1, 150, 10, 30, 70), (1, 2**64 - 1, 190, 10, 30, 70)]


def ai_city(folder):
    return "".join(
        f"{c} {t} {f} {x + 41 - c} {y} {w} {h} -1 -1\n" for c in (6, 41) for f, t, x, y, w, h in WALK
    )


def crops_in(folder):
    return [(row["track"], row["frame"], (folder / row["path"]).read_bytes()) for row in listed(folder)]


@pytest.mark.parametrize(
    ("write", "people"),
    [
        (cvat, 2),
        (supervision, 3),
        (classes_by_name, 1),
        (classes_as_text, 1),
        (deepstream, None),
        (ai_city, None),
    ],
)
def test_other_trackers_files_give_the_same_crops(cut, tmp_path, write, people):
    cut(WALK, "--camera", "c041")
    plain = crops_in(tmp_path / "out")
    assert cut(write(tmp_path), "--camera", "c041", "--replace").json()["person_class"] == people
    assert crops_in(tmp_path / "out") == plain


@pytest.mark.parametrize(
    ("source", "name", "score"), [("door.avi", "door_{}.txt", ""), ("frames", "shot{}.txt", "0.9 ")]
)
def test_ultralytics_labels_give_the_same_crops(cut, street, tmp_path, source, name, score):
    labels = tmp_path / "labels"
    labels.mkdir()
    for f, t, x, y, w, h in WALK:
        person = f"0 {(x + w / 2) / 240:g} {(y + h / 2) / 120:g} {w / 240:g} {h / 120:g} {score}{t}\n"
        (labels / name.format(f)).write_text(f"{person}2 .8 .5 .1 .6 {score}2\n0 .9 .5 .1 .6 {score}\n")
        (labels / f"hall_{f}.txt").write_text("0 .5 .5 .1 .6 7\n")
    cut(WALK, "--fps", 10, source=source)
    outcome = cli("crops", street / source, "--tracks", labels, "--fps", 10, "--out", tmp_path / "site")
    assert "Class 0 was taken for people" in outcome.out
    assert crops_in(tmp_path / "site") == crops_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([(f, -1, *box) for f, _, *box in WALK], ["detections", "no track numbers"]),
        ([(f, t, 8 * x, 8 * y, 8 * w, 8 * h) for f, t, x, y, w, h in WALK], ["do not fit", "240x120"]),
        ([(f, t, x, y + 20, x + w, y + 20 + h) for f, t, x, y, w, h in WALK], ["corners"]),
        ([(f, t, x / 240, y / 120, w / 240, h / 120) for f, t, x, y, w, h in WALK], ["pixels"]),
        ([(2 * f, *rest) for f, *rest in WALK], ["do not fit", "frame 40", "frame 20"]),
        ([(*row[:5], 30) for row in WALK], ["20 tiny", "--min-height"]),
        (
            [(f, t, x + run, *size) for run in (0, 90) for t in (1, 2) for f, _, x, *size in WALK],
            ["ids repeat", "appended"],
        ),
        ([(c, t, f, *box) for c in (1, 2) for f, t, *box in WALK], ["camera,id,frame", "--camera"]),
        ([(*row, 1, 2, 1) for row in WALK] + [(1, 2, 99, 9, 90, 60, 1, 1, 1)], ["--person-class"]),
        ("frame,id,x,y,w,h,class\n1,1,9,9,90,60,car\n2,1,9,9,90,60,car\n", ["car", "--person-class"]),
        ([(0, 0.5, 0.5, 0.1, 0.6, 1)], ["Ultralytics", "folder"]),
        ([*WALK, (20, 2, "nan", 1, 1, 1)], ["line 21"]),
        ([("#N/A", *WALK[0][1:]), *WALK[1:]], ["line 1:", "#N/A"]),
        ([("#N/A", "#REF!", *WALK[0][2:]), *WALK[1:]], ["line 1:", "#N/A"]),
        ([("frame", "id", "x", "y", "w", "h"), ["#N/A"] * 6, *WALK], ["line 2:", "#N/A"]),
        ([*WALK, ("#DIV/0!", *WALK[0][1:])], ["line 21:", "#DIV/0!"]),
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
    assert cut(WALK).refused("another --out", "--overwrite")
    assert cut(WALK, "--overwrite").status == 0 and len(listed(out)) == 7


def test_no_camera_costs_another_its_rows(cut, tmp_path):
    manifest = tmp_path / "out/manifest.csv"
    for camera in ("door", "hall"):
        cut(WALK, "--camera", camera)
    manifest.write_text(manifest.read_text().replace("camid", "Camera"))
    assert cut(WALK[:9], "--camera", "door", "--overwrite").status == 0
    assert [row["Camera"] for row in listed(manifest.parent)] == ["hall"] * 7 + ["door"] * 3
    manifest.write_text(edited := manifest.read_text().replace("seconds", "when"))
    assert cut(WALK, "--camera", "door", "--overwrite").refused("restore") and manifest.read_text() == edited
    manifest.unlink()
    assert cut(WALK, "--camera", "yard").status == 0 and cut(WALK, "--camera", "hall").refused("--overwrite")


def test_one_cameras_crops_are_a_gallery_of_tracks_without_the_preview(cut, tmp_path):
    cut(WALK)
    site, model = tmp_path / "out", STORED / "v2/resumed.safetensors"
    assert cli("embed", model, site, "--out", tmp_path / "g.npz", "--json").json()["images"] == 7
    crop = site / listed(site)[0]["path"]
    for gallery in (tmp_path / "g.npz", crop.parent.parent):
        (match,) = reid_nas.query(model, crop, gallery)["matches"]
        assert (match["camera"], match["track"]) == ("door", "1")


def without_second_row(out):
    lines = (out / "manifest.csv").read_text().splitlines(keepends=True)
    (out / "manifest.csv").write_text("".join(lines[:2] + lines[3:]))


def with_a_crop_blacked_out(out):
    Image.new("RGB", (30, 70)).save(out / listed(out)[0]["path"])


def with_a_column_and_semicolons(out):
    lines = (out / "manifest.csv").read_text().replace(",", ";").splitlines()
    (out / "manifest.csv").write_text("".join(f"note;{line}\n" for line in lines), "utf-16")


def as_released(out):
    next(out.rglob("receipt.json")).unlink()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "edit", [without_second_row, with_a_crop_blacked_out, with_a_column_and_semicolons, as_released]
)
def test_edits_last_until_overwrite(cut, tmp_path, edit):
    out = tmp_path / "out"
    cut(WALK)
    fresh = contents(out)
    edit(out)
    edited = contents(out)
    assert cut(WALK).status == (2 if edit is as_released else 0)
    assert cut(WALK, "--replace").refused("--overwrite") and cut(WALK[:9], "--replace").refused("--overwrite")
    assert contents(out) == edited
    assert cut(WALK, "--camera", "hall").status == cut(WALK[:9], "--camera", "hall", "--replace").status == 0
    rows = edited.pop(out / "manifest.csv").decode(
        "utf-16" if edit is with_a_column_and_semicolons else "utf-8"
    )
    assert (out / "manifest.csv").read_text().splitlines()[:-3] == rows.splitlines()
    assert edited.items() <= contents(out).items()
    assert cut(WALK, "--overwrite").status == 0
    del fresh[out / "manifest.csv"]
    assert fresh.items() <= contents(out).items() and (out / "manifest.csv").read_text().count(".jpg") == 10


def test_replacing_deletes_only_its_own_files(cut, tmp_path):
    cut(WALK)
    old = (tmp_path / "out" / listed(tmp_path / "out")[0]["path"]).parent
    mine = [old / "notes.txt", old / "best" / "0001_0000001.jpg", old.with_name("best") / "0001_0000001.jpg"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert cut(WALK[:9], "--replace").status == 0
    assert all(path.read_text() == "mine" for path in mine) and set(contents(old)) == set(mine[:2])


def test_no_crop_outlives_a_change_late_in_the_footage(cut, street, tmp_path):
    frames = shutil.copytree(street / "frames", tmp_path / "door")
    cut(WALK, "--fps", 10, source=frames)
    Image.new("RGB", (240, 120)).save(frames / "shot19.png")
    assert cut(WALK, "--fps", 10, source=frames).refused("--replace")
    assert cut(WALK, "--fps", 10, "--replace", source=frames).status == 0
    assert not np.any(Image.open(tmp_path / "out" / listed(tmp_path / "out")[-1]["path"]))
    assert len(files_in(tmp_path / "out")) == 7 and len(list(tmp_path.rglob("preview-of-boxes.png"))) == 1


@pytest.mark.parametrize(
    ("limit", "most", "told"),
    [("MAX_ROWS", 14, ["7 more crops", "--every"]), ("MAX_TRACKS", 2, ["1 more tracks", "link"])],
)
def test_a_manifest_that_would_be_too_long_is_refused_before_any_crop(cut, monkeypatch, limit, most, told):
    monkeypatch.setattr(f"reid_nas.footage.crop_folder.{limit}", most)
    assert cut(WALK).status == cut(WALK, "--camera", "hall").status == cut(WALK, "--replace").status == 0
    monkeypatch.delattr(CameraCrops, "add")
    assert cut(WALK, "--camera", "yard").refused(f"limit of {most}", *told)


def test_a_cut_has_the_folder_that_the_release_gave_it(tmp_path):
    """Otherwise the same command would refuse a folder that it filled before an upgrade."""
    (tmp_path / "door").mkdir()
    (tmp_path / "door/1.pgm").write_bytes(b"P5 64 64 255 " + bytes(range(64)) * 64)
    (tmp_path / "t.txt").write_text("1,1,4,4,20,55\n")
    reid_nas.crops(tmp_path / "door", tmp_path / "t.txt", tmp_path / "out", fps=10)
    assert files_in(tmp_path / "out") == {"crops/door-2534e2de/428ff78c/0001_0000001.jpg"}


def test_an_interrupted_run_loses_nothing(cut, street, tmp_path, monkeypatch):
    out, saved, add = tmp_path / "out", [], CameraCrops.add
    cut(WALK[:15])
    before = listed(out)
    (tmp_path / "all.txt").write_text("".join(",".join(map(str, row)) + "\n" for row in WALK))

    def interrupted(self, track, frame, *rest):
        saved.append(frame)
        if len(saved) == 4:
            raise KeyboardInterrupt
        add(self, track, frame, *rest)

    monkeypatch.setattr(CameraCrops, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reid_nas.crops(street / "door.avi", tmp_path / "all.txt", out, replace=True)
    assert listed(out) == before and files_in(out) > {row["path"] for row in before}
    reid_nas.crops(street / "door.avi", tmp_path / "all.txt", out, replace=True)
    assert [int(row["frame"]) for row in listed(out)] == [1, 4, 7, 10, 13, 16, 19] and len(files_in(out)) == 7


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
