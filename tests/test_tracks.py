"""Datasets of tracks, and crops with no labels at all."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from support import cli

from reid_nas import InputError, inspect_data
from reid_nas.config import Config, DataConfig
from reid_nas.config_files import override
from reid_nas.data.checks import concerns, why_unscorable
from reid_nas.data.dataset import identities
from reid_nas.data.inputs import fingerprint, open_dataset, open_inputs
from reid_nas.data.manifest import write_manifest
from reid_nas.data.training_set import TrainingSet, draw_identities
from reid_nas.jobs.folds import draw_folds
from reid_nas.jobs.opening import open_run_inputs

HEADER = ["path", "track", "camid", "frame", "seconds"]


def draw(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(name.encode())).integers(0, 256, (8, 4, 3), np.uint8)
        Image.fromarray(noise).save(root / name)
    return root


def table(path, header, rows, **dialect):
    with open(path, "w", newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def opened(location, labels="people", **needs):
    return open_dataset(location, DataConfig(labels=labels), **needs)


def site(location, labels="people"):
    return opened(location, labels, needs_test=False, needs_labels=False)


@pytest.fixture
def rows(tmp_path):
    """In each camera, tracks 1 to 3 last three seconds, and 4 to 8 one."""
    rows = [
        [f"{camera}/{track}_{frame}.bmp", track, camera, frame, (frame - 1) / 2]
        for camera in ("door", "=hall")
        for track in range(1, 9)
        for frame in range(1, 8 if track <= 3 else 4)
    ]
    draw(tmp_path, *(row[0] for row in rows))
    return rows


def test_a_track_is_an_identity_of_its_camera(rows, tmp_path):
    table(tmp_path / "manifest.csv", HEADER, rows)
    dataset = site(tmp_path)
    assert dataset.tracks and not (dataset.query or dataset.notes)
    assert set(dataset.train) == {(str(tmp_path / p), f"{c}/{t}", c, f, s) for p, t, c, f, s in rows}


@pytest.mark.parametrize("labels", ["people", "camera"])
def test_a_drawn_split_of_tracks_can_be_scored_and_reads_back(rows, tmp_path, labels):
    dataset = opened(table(tmp_path / "m.csv", HEADER, rows))
    assert dataset.same_camera and not concerns(dataset) and "counts as wrong" in dataset.notes[-1]
    assert sorted(pid.partition("/")[0] for pid in identities(dataset.query)) == ["=hall"] * 2 + ["door"] * 2
    for query in dataset.query:
        assert any(c.pid == query.pid and abs(c.seconds - query.seconds) >= 2 for c in dataset.gallery)
    write_manifest(dataset, tmp_path / "split.csv")
    again = opened(tmp_path / "split.csv", labels)
    assert again.splits() == dataset.splits() and again.tracks and again.same_camera


@pytest.mark.parametrize(("same_camera", "gap"), [(False, 2), (True, 2), (True, 0), (True, 3)])
def test_held_out_people_are_scored_by_the_rules_of_the_test(rows, tmp_path, same_camera, gap):
    manifest = table(tmp_path / "m.csv", ["path", "pid", *HEADER[2:]], rows)
    keys = {"data.sources": [str(manifest)], "data.same_camera": same_camera}
    config = override(Config(), keys | {"evaluation.min_gap_seconds": gap})
    data = TrainingSet.join(open_run_inputs(config, begun=None).sources, (8, 4))
    labels = data.labels_against_itself()
    for row, (query, person) in enumerate(zip(data.crops, labels.people(), strict=True)):
        expected = [
            number
            for number, crop in enumerate(data.crops)
            if crop.pid == query.pid
            and crop != query
            and (crop.camid != query.camid or (same_camera and abs(crop.seconds - query.seconds) >= gap))
        ]
        assert labels.matches(row, person).tolist() == expected


def with_copies(root, cameras):
    """Return a site of 16 people who have an image and its copy. The first eight have another image too."""
    rows = []
    for pid in range(1, 17):
        names = [f"{pid}.bmp", f"{pid} copy.bmp", f"{pid} other.bmp"][: 3 if pid <= 8 else 2]
        shutil.copy(draw(root, *names) / names[0], root / names[1])
        rows += [[name, pid, camera] for name, camera in zip(names, cameras, strict=False)]
    return site(table(root / "m.csv", ["path", "pid", "camid"], rows))


@pytest.mark.parametrize("cameras", ["aaa", "abc", "abb", "aba"])
def test_a_copy_is_no_match_among_held_out_people(tmp_path, cameras):
    data = TrainingSet.join([with_copies(tmp_path, cameras)], (8, 4))
    labels = data.labels_against_itself()
    for row, (query, person) in enumerate(zip(data.crops, labels.people(), strict=True)):
        expected = [
            other for other in person if ("other" in data.crops[other].path) != ("other" in query.path)
        ]
        assert labels.matches(row, person).tolist() == expected


def test_a_person_with_only_copies_of_one_image_is_not_held_out(tmp_path):
    dataset, scorable = with_copies(tmp_path, "abc"), {f"1/{pid}" for pid in range(1, 9)}
    assert set(draw_identities([dataset], 0.75, 0, seed=0).validation) == scorable
    assert {name for fold in draw_folds(dataset, Config(), "") for name in fold} == scorable


def test_tracks_that_cannot_be_scored_say_why(rows, tmp_path):
    short = table(tmp_path / "m.csv", HEADER, [row for row in rows if row[1] > 3])
    assert "min_gap_seconds" in str(inspect_data(short)["problems"])
    assert not inspect_data(short, overrides={"evaluation.min_gap_seconds": 1})["problems"]
    few = opened(table(tmp_path / "m.csv", HEADER, [row for row in rows if row[1] <= 3]))
    assert "4 tracks" in why_unscorable(few)


def test_labels_within_a_camera_leave_the_test_split_its_people(people, tmp_path):
    plain, apart = opened(people), opened(people, "camera")
    assert apart.tracks and not apart.same_camera and not concerns(apart)
    assert (apart.query, apart.gallery) == (plain.query, plain.gallery)
    assert {c.path: c.pid for c in apart.train} == {c.path: f"{c.camid}/{c.pid}" for c in plain.train}
    write_manifest(apart, tmp_path / "split.csv")
    again = opened(tmp_path / "split.csv")
    assert again.splits() == apart.splits() and again.tracks and not (again.same_camera or again.notes)
    combined = open_inputs(DataConfig(sources=str(people), labels="camera", combine_all=True)).sources[0]
    assert len(identities(combined.train)) == 28 * 3


def test_with_both_columns_a_note_says_which_is_used(rows, tmp_path):
    both = table(tmp_path / "m.csv", [*HEADER, "pid"], [[*row, row[1] % 4] for row in rows])
    alone = table(tmp_path / "n.csv", ["path", "camid", "pid"], [[r[0], r[2], r[1] % 4] for r in rows])
    for got, wanted in zip(opened(both).splits().values(), opened(alone).splits().values(), strict=True):
        assert fingerprint(got) == fingerprint(wanted)
    assert "data.labels=camera" in opened(both).notes[0]
    tracks = site(both, "camera")
    assert len(identities(tracks.train)) == 16 and "'pid' is not used" in tracks.notes[0]


def test_a_track_spelt_two_ways_is_one_and_cameras_that_look_alike_keep_their_tracks(rows, tmp_path):
    expected = site(table(tmp_path / "m.csv", HEADER, rows)).train
    rows[1][1] = "01"
    assert site(table(tmp_path / "m.csv", HEADER, rows)).train == expected
    alike = site(
        table(tmp_path / "m.csv", HEADER, [[*r[:2], r[2].replace("=hall", "Door"), *r[3:]] for r in rows])
    )
    assert len(identities(alike.train)) == 16 and "'Door' and 'door' look alike" in alike.notes[0]


def test_times_as_spreadsheets_save_them(rows, tmp_path):
    saved = [[*row[:3], f"{row[3]},0", f"{row[4]:.3f}".replace(".", ",")] for row in rows]
    header = ["File", "Track ID", "Camera", "Frame No.", "Time (s)"]
    german = table(tmp_path / "n.csv", header, saved, delimiter=";")
    assert site(german).train == site(table(tmp_path / "m.csv", HEADER, rows)).train


@pytest.mark.parametrize(("column", "cell"), [(1, ""), (3, "1.5"), (4, "0:03"), (4, "1,250")])
def test_a_bad_cell_is_named(rows, tmp_path, column, cell):
    rows[1][column] = cell
    with pytest.raises(InputError, match=f"line 3: '{HEADER[column]}' is"):
        site(table(tmp_path / "m.csv", HEADER, rows))


def test_beside_a_pid_a_frame_may_be_anything(rows, tmp_path):
    dataset = site(table(tmp_path / "m.csv", ["path", "pid", "frame"], [[r[0], r[1], "a.jpg"] for r in rows]))
    assert len(dataset.train) == len(rows) and "'frame' is not used" in dataset.notes[0]


def test_a_manifest_without_labels_is_only_for_those_who_need_none(rows, tmp_path):
    manifest = table(tmp_path / "m.csv", ["path", "camid"], [[row[0], "one"] for row in rows])
    for dataset in (site(manifest), site(tmp_path, "camera")):
        assert [(c.pid, c.camid) for c in dataset.train] == [("", "one")] * len(rows) and not dataset.tracks
    with pytest.raises(InputError, match="'pid'"):
        opened(manifest)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["a.bmp", "0001_c1_1.bmp"], {("", "")}),
        (["door/a.bmp", "hall/monday/a.bmp"], {("", "door"), ("", "hall")}),
        (["site/cam1/a.bmp", "site/cam2/a.bmp"], {("", "cam1"), ("", "cam2")}),
        (["0001_c1_1.bmp", "0002_c2_1.bmp"], {("1", "1"), ("2", "2")}),
        (["Ann/cam1/a.bmp", "Bo/cam2/a.bmp"], {("Ann", "cam1"), ("Bo", "cam2")}),
        ([f"{n}/a.bmp" for n in range(20)], {(str(n), "") for n in range(20)}),
    ],
)
def test_folders_of_a_site(tmp_path, names, labels):
    dataset = site(draw(tmp_path, *names))
    assert {(crop.pid, crop.camid) for crop in dataset.train} == labels and len(dataset.train) == len(names)


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("bare", "no labels"),
        ("cameras", "no labels"),
        ("listed", "no labels"),
        ("tracks", "is a track"),
        ("people", "is a person"),
    ],
)
def test_data_of_any_kind_opens_where_labels_are_optional(rows, tmp_path, kind, said):
    place = tmp_path / "set"
    if kind == "tracks":
        place = table(tmp_path / "m.csv", HEADER, rows)
    elif kind == "listed":
        place = table(tmp_path / "m.csv", ["path"], [row[:1] for row in rows])
    else:
        name = {"bare": "{}_{}.bmp", "cameras": "cam{}/{}.bmp", "people": "Ann {}/{}.bmp"}[kind]
        draw(place, *(name.format(n % 6, n) for n in range(len(rows))))
    labelled, found = said != "no labels", inspect_data(place)
    assert (found["labelled"], found["tracks"], found["problems"]) == (labelled, kind == "tracks", [])
    assert said in cli("data", place).out
    inputs = open_inputs(DataConfig(sources=str(place)), needs_labels=False)
    if kind == "people":  # so few folders may be cameras, and training to tell those apart would do harm
        assert not inputs.scored and "taken for a camera" in inputs.warnings[0]
        draw(place, *(f"Ann {6 + n % 12}/{n}.bmp" for n in range(24)))
        rows = rows + rows[:24]
        inputs = open_inputs(DataConfig(sources=str(place)), needs_labels=False)
    assert len(inputs.sources[0].crops) == len(rows) and len(inputs.scored) == labelled
    if not labelled:
        assert (found["train"]["images"], found["train"]["identities"]) == (len(rows), 0)
        with pytest.raises(InputError):
            open_inputs(DataConfig(sources=str(place)))
