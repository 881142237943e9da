"""Data as people keep it is read rightly, or refused with the cause."""

import csv
import json
import os
import shutil
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from support import cli

from reid_nas import InputError
from reid_nas.config import DataConfig
from reid_nas.data import training_record as recording
from reid_nas.data.checks import concerns
from reid_nas.data.dataset import DataVersion, identities, labels_of
from reid_nas.data.inputs import fingerprint, fingerprints, open_dataset, open_inputs
from reid_nas.data.manifest import write_manifest
from reid_nas.data.store import decoded
from reid_nas.data.training_record import people_trained_on, training_record
from reid_nas.data.training_set import draw_identities
from reid_nas.retrieval.features import Features

MARKET = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
TRAIN = [("train", p, c, n) for p in range(1, 7) for c in (1, 2) for n in (0, 1)]
SHOTS = [
    *TRAIN,
    *(("query", p, 1, 0) for p in range(7, 10)),
    *(("gallery", p, c, 1) for p in range(7, 10) for c in (1, 2)),
]


def pixels(*shot):
    return np.random.default_rng(shot).integers(0, 256, (16, 8, 3), np.uint8)


def tree(root, place, shots=SHOTS):
    for split, *shot in shots:
        path = root / place(split, *shot)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(*shot)).save(path)
    return root


def name(p, c, n):
    return f"{p:04}_c{c}s1_{n:06}_00.bmp"


@pytest.fixture
def rows(tmp_path):
    tree(tmp_path, lambda _, *shot: f"crops/{name(*shot)}")
    return [(f"crops/{name(p, c, n)}", p, c, split) for split, p, c, n in SHOTS]


@pytest.fixture
def table(tmp_path):
    def write(rows, header="path,pid,camid,split", name="m.csv"):
        with open(tmp_path / name, "w", newline="") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return tmp_path / name

    return write


def opened(location, **options):
    return open_dataset(location, DataConfig(**options))


def inputs_of(*sources, targets=(), **options):
    return open_inputs(DataConfig(sources=[*map(str, sources)], targets=[*map(str, targets)], **options))


def warnings_of(location):
    return "\n".join(cli("data", location, "--json").json()["warnings"])


def people_in(dataset):
    return [len(identities(crops)) for crops in dataset.parts().values()]


@pytest.mark.parametrize(
    "header",
    ["path,pid,camera_name,partition", "filename,person_id,camera,subset", "Image,Label,Cam ID,Set"],
)
def test_columns_under_their_usual_names(rows, table, header):
    expected = opened(table(rows))
    assert opened(table(rows, header)) == expected and not warnings_of(table(rows, header))


def test_unused_columns_are_named_and_do_not_displace_better_ones(rows, table):
    expected = opened(table(rows)).splits()
    path = table([(n, n, *row, "red") for n, row in enumerate(rows)], ",id,path,person,camid,split,coat")
    assert opened(path).splits() == expected
    assert "number 1 (no name), 'id', 'coat'" in warnings_of(path)
    assert "No problems" not in cli("data", path).out


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x_1,x_2,y_1,y_2", (2, 7, 0, 12)),
        ("xmin,ymin,xmax,ymax,width,height", (2, 0, 7, 12, 8, 16)),
        ("bb_left,bb_top,bb_width,bb_height", (1.8, -3, "5,1", 15)),
    ],
)
def test_boxes_are_cut_out(rows, table, tmp_path, header, cells):
    dataset = opened(table([(*row, *cells) for row in rows], f"path,pid,camid,split,{header}"))
    expected = [pixels(*shot)[:12, 2:7] for _, *shot in TRAIN]
    np.testing.assert_array_equal(decoded([crop.path for crop in dataset.train], (12, 5)), expected)
    write_manifest(dataset, tmp_path / "again.csv")
    assert opened(tmp_path / "again.csv").splits() == dataset.splits()


def test_boxes_of_one_frame_are_different_images(rows, table):
    def boxed(top):
        boxes = [(rows[0][0], *row[1:], n % 4, top + n // 4, 3, 3) for n, row in enumerate(rows)]
        return table(boxes, "path,pid,camid,split,x,y,w,h")

    first = inputs_of(boxed(0))
    assert not first.warnings and fingerprints(first) != fingerprints(inputs_of(boxed(1)))
    with pytest.raises(InputError, match="outside the image's 8x16 pixels"):
        inputs_of(boxed(10))


def test_boxes_that_only_tell_where_crops_came_from_are_not_cut(rows, table):
    expected = opened(table(rows)).splits()
    path = table([(*row, 3, 5, 8, 16) for row in rows], "path,pid,camid,split,x,y,w,h")
    assert opened(path).splits() == expected and "'x', 'y', 'w', 'h'" in warnings_of(path)


@pytest.mark.parametrize("header", ["path,pid,camid,split", "path,pid,camid"])
def test_labels_spelt_several_ways_are_one(rows, table, header):
    def spelt(rows):
        return table([row[: len(header.split(","))] for row in rows], header)

    expected = opened(spelt([(f, p, f"door {c}", s) for f, p, c, s in rows])).splits()
    mixed = spelt(
        (f, [p, f"{p:04}", f"{p}.0"][n % 3], f"Door\xa00{c}" if n == 3 else f"door {c}", s)
        for n, (f, p, c, s) in enumerate(rows)
    )
    got = opened(mixed).splits()
    assert {s: [(c.path, int(float(c.pid)), c.camid) for c in crops] for s, crops in got.items()} == {
        s: [(c.path, int(c.pid), c.camid) for c in crops] for s, crops in expected.items()
    }
    assert len(identities(opened(mixed).crops)) == 9
    assert all(pair in warnings_of(mixed) for pair in ("'1' and '1.0'", "'door 2' and 'Door 02'"))


def test_numbers_that_differ_stay_apart(rows, table):
    apart = {1: "1.1", 2: "1.01", 3: "10", 4: "100", 5: "1", 6: "1.10"}
    path = table([(f, apart.get(p, p), c, s) for f, p, c, s in rows])
    assert people_in(opened(path)) == [6, 0, 3, 3] and not warnings_of(path)


@pytest.mark.parametrize("sign", ["frame", "boxes"])
@pytest.mark.parametrize("together", [False, True])
def test_two_spellings_in_one_frame_are_two_people(rows, table, sign, together):
    listed = [(f, "0001" if p == 2 else p, c, s) for f, p, c, s in rows]
    if sign == "frame":
        cells = [(*row, 0 if together and n == 4 else n) for n, row in enumerate(listed)]
        path = table(cells, "path,pid,camid,split,frame")
    else:
        listed[4] = (rows[0 if together else 4][0], *listed[4][1:])
        path = table([(*row, n % 5, 0, 3, 3) for n, row in enumerate(listed)], "path,pid,camid,split,x,y,w,h")
    assert people_in(opened(path))[0] == (6 if together else 5)


@pytest.mark.parametrize("cameras", ["named", "unknown", "same"])
def test_a_copy_of_a_query_is_not_its_match(rows, table, tmp_path, cameras):
    listed = [row for row in rows if row[3] != "query"]
    listed += [
        (shutil.copy(tmp_path / f, tmp_path / f"{p}.bmp"), p, 9, "query") for f, p, _, _ in rows[-6::2]
    ]
    path = (
        table(listed)
        if cameras != "unknown"
        else table([(f, p, s) for f, p, _, s in listed], "path,pid,split")
    )
    dataset = opened(path, same_camera=cameras == "same")
    # Each query is nearest to its copy, and farthest from the other image of its person.
    gallery = np.repeat(np.eye(3, dtype=np.float32), 2, axis=0) * np.float32([[1], [-1]] * 3)
    labels = labels_of(dataset.query, dataset.gallery, dataset.same_camera)
    scores = Features(gallery[::2].copy(), gallery, labels).ranking().scores()
    assert (scores["rank1"], scores["mAP"]) == (0, pytest.approx(1 / 5))
    assert concerns(dataset) == [
        "3 queries have a duplicate in the gallery, which does not count as their match."
    ]


def test_test_images_are_left_out_of_training_and_counted(rows, table, tmp_path):
    leaked = [
        (shutil.copy(tmp_path / f, tmp_path / f"{p}{c}.bmp"), 100 + p, c, "train") for f, p, c, _ in rows[-4:]
    ]
    clean = opened(table(rows)).train
    inputs = inputs_of(table(rows + leaked))
    assert inputs.sources[0].train == inputs.all[0].train == clean
    (warning,) = inputs.warnings
    assert warning == f"m: {warnings_of(table(rows + leaked))}" and "4 training images" in warning

    inputs = inputs_of(table(rows), table(leaked + rows[:2], name="more.csv"))
    assert [len(source.train) for source in inputs.sources] == [24, 2]
    assert inputs.warnings == [
        "more: 4 training images are also test images of m, and are left out of training."
    ]


@pytest.mark.parametrize("combine_all", [False, True])
def test_a_targets_test_images_are_never_trained_on(rows, table, combine_all):
    target = table(
        [(*rows[0][:3], "query"), *((*row[:3], "gallery") for row in rows[2:6] + rows[-1:])], name="t.csv"
    )
    inputs = inputs_of(table(rows), targets=[target], combine_all=combine_all)
    trained = {crop.path for crop in inputs.sources[0].train}
    assert len(trained) == (27 if combine_all else 19) and not trained & {
        c.path for c in opened(target).crops
    }


def test_a_run_that_began_on_the_data_as_written_continues_on_it(rows, table):
    listed = [(f, f"{p:04}" if n == 1 else p, c, s) for n, (f, p, c, s) in enumerate(rows)]
    options = DataConfig(sources=str(table([*listed, (rows[-1][0], 50, 1, "train")])))
    begun = {
        "source 1 train": "25 images, e99ecb1dd976",
        "test set 1 query": "3 images, d71a8b8d621d",
        "test set 1 gallery": "6 images, bea56a963016",
    }  # as version 0.1 stored them
    new, continued = open_inputs(options), open_inputs(options, begun=begun)
    assert [people_in(inputs.sources[0])[0] for inputs in (new, continued)] == [6, 8]
    assert fingerprints(continued) == begun and "scores too high" in continued.warnings[0]
    assert (
        open_inputs(options, begun=fingerprints(new)) == new == open_inputs(options, begun={"other": "data"})
    )


def test_images_with_one_crc_are_not_copies_but_a_run_that_took_them_so_continues(rows, table, tmp_path):
    twins = [tmp_path / rows[0][0], tmp_path / rows[-1][0]]
    for path in twins:  # all that ends in its own CRC-32 has one CRC-32
        path.write_bytes((raw := path.read_bytes()) + zlib.crc32(raw).to_bytes(4, "little"))
    assert len({zlib.crc32(path.read_bytes()) for path in twins}) == 1
    inputs = inputs_of(table(rows))
    assert len(inputs.sources[0].train) == 24 and not inputs.warnings

    _, query, gallery = inputs.sources[0].splits().values()
    parts = {
        "source 1 train": opened(table(rows[1:])).train,
        "test set 1 query": query,
        "test set 1 gallery": gallery,
    }
    begun = {part: fingerprint(crops, DataVersion.CRC) for part, crops in parts.items()}
    assert fingerprints(open_inputs(DataConfig(sources=str(table(rows))), begun=begun)) == begun

    before = fingerprint(inputs.sources[0].train)
    twins[0].write_bytes(twins[1].read_bytes())
    assert fingerprint(inputs.sources[0].train) != before


@pytest.mark.parametrize("label", ["unknown", "Unlabeled", "new_whale", "-1", "-1.0", "?", "#N/A", "NaN"])
@pytest.mark.parametrize("column", ["pid", "track"])
def test_a_placeholder_is_nobodys_name(rows, table, label, column):
    header = f"path,{column},camid,split"
    expected = opened(table([row for row in rows if row[1] not in (1, 2, 9)], header)).splits()
    path = table([(f, label if p in (1, 2, 9) else p, c, s) for f, p, c, s in rows], header)
    found = cli("data", path, "--json").json()
    assert opened(path).splits() == expected and found["unlabelled"] == 11
    assert f"11 images labelled '{label}' are left out" in found["notes"][0]
    assert len(open_dataset(path, DataConfig(), version=DataVersion.CRC).crops) == len(rows)
    assert cli("data", table([(f, label, c, s) for f, _, c, s in rows], header)).refused("every image", label)


def test_one_bad_time_does_not_cost_the_others(rows, table):
    timed = [(*row, n or "#N/A") for n, row in enumerate(rows)]
    dataset = opened(table(timed, "path,pid,camid,split,seconds"))
    assert [crop.seconds for crop in dataset.crops] == [None, *range(1, len(rows))]
    assert "line 2" in dataset.notes[0] and dataset.labels().footage


def test_names_that_resemble_placeholders_are_people(rows, table):
    names = {1: "Nan", 2: "Na", 3: "unknown 3", 4: "0", 5: "-10", 6: "Misco"}
    assert people_in(opened(table([(f, names.get(p, p), c, s) for f, p, c, s in rows]))) == [6, 0, 3, 3]


@pytest.mark.parametrize("split", ["drawn", "test", "given"])
def test_one_person_with_most_images_does_not_decide_the_scores(tmp_path, split):
    def place(_, p, c, n):
        folder = {"drawn": "", "test": "test/", "given": "gallery/" if n % 2 else "query/"}[split]
        return f"{folder if p < 9 else 'train/' * bool(folder)}{p or 'guard'}/{n}.bmp"

    tree(tmp_path, place, [("", p, 0, n) for p in range(12) for n in range(2 if p else 80)])
    told = warnings_of(tmp_path)
    assert "'guard' has 78% of the images" in told
    assert ("does not decide" in told, "and so decides" in told) == (split != "given", split == "given")
    for seed in range(6):
        dataset = opened(tmp_path, split_seed=seed)
        queries = [crop.pid for crop in dataset.query]
        assert queries.count("guard") == {"drawn": 0, "test": 2, "given": 40}[split]
        assert len(set(dataset.crops)) == 102


@pytest.mark.parametrize(("sizes", "ratio"), [([(8, 24)] * 4, 1 / 3), ([(16, 8)] * 3 + [(8, 80)], 2)])
def test_the_aspect_ratio_is_the_median_crops(rows, table, tmp_path, sizes, ratio):
    for n, row in enumerate(rows[:24]):
        Image.new("RGB", sizes[n % 4][::-1], (n, 0, 0)).save(tmp_path / row[0])
    assert inputs_of(table(rows)).aspect_ratio == pytest.approx(ratio)


@pytest.mark.parametrize("most", [50_000, 6])
def test_training_people_are_known_by_content_under_any_name(rows, table, tmp_path, monkeypatch, most):
    monkeypatch.setattr(recording, "_MAX_IMAGES", most)
    inputs = inputs_of(table(rows))
    record = json.loads(json.dumps(training_record(inputs.sources)))
    tested = [*inputs.scored[0].query, *inputs.scored[0].gallery]
    assert len(record) == 11 * min(most, 24) and not people_trained_on(record, tested)
    renamed = [
        (shutil.copy(tmp_path / f, tmp_path / f"{n}.bmp"), f"x{p}", c, "test")
        for n, (f, p, c, _) in enumerate(rows)
        if p > 2
    ]
    moved = opened(table(renamed))
    assert len(people_trained_on(record, [*moved.query, *moved.gallery])) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_names_that_are_not_utf8_survive_a_saved_split(tmp_path):
    odd = os.fsdecode(b"\xca\xfd")
    dataset = opened(tree(tmp_path / odd, lambda _, p, c, n: f"{odd}{p}/{c}{n}.bmp", TRAIN))
    write_manifest(dataset, tmp_path / "again.csv")
    assert opened(tmp_path / "again.csv").splits() == dataset.splits()
    assert cli("run", "--data", tmp_path / odd, "--out", tmp_path / f"run{odd}").refused("run%CA%FD", "--out")


def test_people_with_one_image_each_are_a_problem(rows, table):
    assert "second image" in warnings_of(table(rows[:24:4] + rows[24:]))
    assert "second image" in cli("data", table([row[:2] for row in rows[:24:4]], "path,pid")).out


def test_a_run_keeps_every_warning(rows, table):
    path = table([*((f, p, c, "x") for f, p, c, _ in rows), ("gone.png", 1, 1, "x")], "path,pid,camid,coat")
    warnings = "\n".join(inputs_of(path, skip_unreadable=True, combine_all=True).warnings)
    assert all(words in warnings for words in ("'coat'", "was drawn", "gone.png", "combineall"))


def test_a_gallery_of_one_person_is_not_scored(rows, table):
    lone = table([row for row in rows if row[1] < 8], name="lone.csv")
    with pytest.raises(InputError, match="only one person"):
        inputs_of(lone)
    inputs = inputs_of(table(rows), lone)
    assert [dataset.name for dataset in inputs.scored] == ["m"] and "not scored" in inputs.warnings[0]


@pytest.mark.parametrize("kind", ["folder", "manifest"])
def test_training_data_alone_is_split_unless_something_else_is_scored(rows, table, tmp_path, kind):
    source = table(rows[:24])
    if kind == "folder":
        source = tree(tmp_path / "set", lambda s, *shot: f"{MARKET[s]}/{name(*shot)}", TRAIN)
    alone = inputs_of(source)
    assert people_in(alone.scored[0]) == [4, 0, 2, 2] and alone.scored[0].needs_split
    assert "2 of its 6 people are held out" in alone.warnings[0] and "too high" not in alone.warnings[0]
    aimed = inputs_of(source, targets=[table(rows[24:], name="target.csv")])
    assert people_in(aimed.sources[0]) == [6, 0, 0, 0] and not aimed.warnings
    assert [dataset.name for dataset in aimed.scored] == ["target"]


@pytest.mark.parametrize("kind", ["folders", "manifest"])
def test_train_val_test(rows, table, tmp_path, kind):
    def part(p):
        return "test" if p > 6 else "valid" if p > 4 else "train"

    source = table([(f, p, c, part(p)) for f, p, c, _ in rows])
    if kind == "folders":
        source = tree(tmp_path / "set", lambda _, p, c, n: f"{part(p)}/{p}/IMG_{c}{n}.png")
    dataset, found = opened(source), cli("data", source, "--json").json()
    assert [found[key]["identities"] for key in ("train", "validation", "query", "gallery")] == [4, 2, 3, 3]
    assert dataset.validation == {"5", "6"} and len(dataset.train) == 24 and not found["problems"]
    assert "validation" in cli("data", source).out.split()
    write_manifest(dataset, tmp_path / "again.csv")
    assert opened(tmp_path / "again.csv").parts() == dataset.parts()


def test_validation_people_are_neither_training_people_nor_drawn_for_the_test(rows, table):
    shared = opened(table([(*row[:3], "val") if n < 6 else row for n, row in enumerate(rows)]))
    assert people_in(shared) == [6, 0, 3, 3] and "both train and val" in shared.notes[0]
    assert people_in(opened(table([(f, p, c, "val" if p > 4 else "train") for f, p, c, _ in rows]))) == [
        2,
        5,
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("place", "layout"),
    [
        (lambda _, p, c, n: name(p, c, n), "named crops"),
        (lambda _, p, c, n: f"cam{c}/{name(p, c, n)}", "named crops"),
        (lambda _, p, c, n: f"person {p}/camera {c}/{n}.png", "a folder per person"),
        (lambda _, p, c, n: f"VIPeR/cam_{' ab'[c]}/{p:03}_{45 * n}.bmp", "VIPeR"),
        (lambda _, p, c, n: f"campus/{p:04}{2 * c + n - 1:03}.png", "CUHK01"),
        (lambda _, p, c, n: f"images_detected/{1 + p % 2}_{p // 2:03}_{c}_{5 * c + n:02}.png", "CUHK03"),
    ],
)
def test_folders_without_a_split_give_people_and_cameras(tmp_path, place, layout):
    dataset = opened(tree(tmp_path / "set", place, TRAIN))
    crops = {crop.path: crop for crops in dataset.splits().values() for crop in crops}
    read = {(p, c, *crops[str(tmp_path / "set" / place(s, p, c, n))][1:3]) for s, p, c, n in TRAIN}
    assert len({(p, pid) for p, _, pid, _ in read}) == len(identities(crops.values())) == 6
    assert len({(c, camid) for _, c, _, camid in read}) == len({crop.camid for crop in crops.values()}) == 2
    assert (dataset.layout, people_in(dataset)) == (layout, [4, 0, 2, 2])


def test_free_names_in_split_folders(tmp_path):
    dataset = opened(tree(tmp_path, lambda s, p, c, n: f"{s}/person {p}/IMG_{c}{n}.png"))
    assert people_in(dataset) == [6, 0, 3, 3] and dataset.query[0][1:3] == ("person 7", "")


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        (lambda _, p, c, n: f"cam{c:02}/person{p}_frame{n}.png", "cameras"),
        (lambda _, p, c, n: f"cam{c}/{p}/{n}.png", "cameras"),
        (lambda _, p, c, n: f"video_{c}/{p}_{n}.png", "recordings"),
        (lambda s, p, c, n: f"{s}/cam{c}/{p}_{n}.png", "cameras"),
        (lambda s, *shot: f"{s if s == 'query' else 'bounding_box_default'}/{name(*shot)}", "query"),
        (lambda s, *shot: f"{MARKET[s].split('_')[-1]}/{name(*shot)}", "train"),
    ],
)
def test_folders_that_are_not_people_are_refused(tmp_path, place, cause):
    with pytest.raises(InputError, match=f"{cause}.*not people"):
        opened(tree(tmp_path, place))


def test_what_contradicts_the_folders_is_pointed_out(tmp_path, table):
    tree(tmp_path, lambda _, p, c, n: f"{'abcd'[p % 4]}/{name(p, c, n)}")
    table([("a/1.png", 1)], "image,label")
    assert all(words in warnings_of(tmp_path) for words in ("names give several", "m.csv is not used"))


@pytest.mark.parametrize(
    ("place", "file"),
    [
        (lambda _, p, c, n: f"images_labeled/1_{p:03}_{c}_{5 * c + n:02}.png", "splits_new_labeled.json"),
        (lambda _, p, c, n: f"campus/{p:04}{2 * c + n - 1:03}.png", "splits.json"),
        (lambda _, p, c, n: f"VIPeR/cam_{' ab'[c]}/{p:03}_{n}.bmp", "splits.json"),
    ],
)
def test_torchreids_split_files_are_followed_from_another_machine(tmp_path, place, file):
    split = {part: [] for part in MARKET}
    for s, p, c, n in SHOTS:
        split[s].append(["D:\\reid\\" + place(s, p, c, n).replace("/", "\\"), p % 6, c - 1])
    (tree(tmp_path, place) / file).write_text(json.dumps([split]))
    dataset = opened(tmp_path)
    for part, crops in dataset.splits().items():
        assert [crop.path for crop in crops] == [str(tmp_path / place(*s)) for s in SHOTS if s[0] == part]
    assert people_in(dataset) == [6, 0, 3, 3] and not warnings_of(tmp_path)
    (tmp_path / place(*SHOTS[0])).unlink()
    assert cli("data", tmp_path).refused(file, "unpacked")
    (tmp_path / file).write_text("[{}]")
    assert cli("data", tmp_path).refused(file, "not a split file")


def test_cuhk02_numbers_each_pair_anew_and_tests_the_last(tmp_path):
    shots = [("", p, c, 0) for p in range(10) for c in (1, 2)]
    tree(tmp_path, lambda _, p, c, n: f"Dataset/P{1 + p // 2}/cam{c}/{p % 2:03}_0{c}.png", shots)
    assert people_in(opened(tmp_path)) == [8, 0, 2, 2] and not warnings_of(tmp_path)


def test_msmt17_in_markets_folders(tmp_path):
    def place(split, p, c, n):
        return f"{MARKET[split]}/{(p - 1) % 6:04}_c{c}_{n:04}.jpg"

    assert opened(tree(tmp_path / "set", place, [*SHOTS, ("train", 1, 3, 0)])).layout == "named crops"
    assert "both training and test" in warnings_of(tmp_path)
    assert (
        opened(tree(tmp_path / "set", place, [("train", 2, c, 0) for c in range(4, 16)])).layout == "MSMT17"
    )
    assert "both training and test" not in warnings_of(tmp_path) and "32,621" in warnings_of(tmp_path)
    assert len(identities(inputs_of(tmp_path, combine_all=True).sources[0].train)) == 9


@pytest.mark.parametrize(
    ("file", "words"), [("a.zip", "Unpack"), ("a.tar.gz", "Unpack"), ("a.XLSX", "as CSV"), ("a.mp4", "video")]
)
def test_other_files_are_called_what_they_are(tmp_path, file, words):
    (tmp_path / file).write_bytes(b"\0\x81")
    assert cli("data", tmp_path / file).refused(file, words) and cli("data", tmp_path).refused(file, words)


def test_one_stray_file_does_not_cost_all_the_cameras(tmp_path):
    tree(tmp_path, lambda _, p, c, n: f"person {p}/cam{c}/{n}.bmp")
    shutil.copy(tmp_path / "person 1/cam1/0.bmp", tmp_path / "person 1/stray.bmp")
    assert cli("data", tmp_path).refused("stray.bmp", "no camera")


@pytest.mark.parametrize(
    "folders",
    [("training", "query", "gallery"), ("train", "test/query", "test/gallery")],
    ids=lambda folders: folders[0],
)
def test_the_training_folder_is_found(tmp_path, folders):
    places = dict(zip(MARKET, folders, strict=True))
    tree(tmp_path, lambda split, *shot: f"{places[split]}/{name(*shot)}")
    assert len(open_dataset(tmp_path, DataConfig()).train) == len(TRAIN)


def test_a_split_that_the_layout_leaves_out_is_named(tmp_path):
    tree(tmp_path, lambda split, p, c, n: f"{'test' if p == 6 else split}/{name(p, c, n)}")
    assert "'test' is left out" in warnings_of(tmp_path)


def test_folders_that_the_names_overrule_are_named(tmp_path):
    tree(tmp_path, lambda split, p, c, n: f"{'train' if split == 'train' else 'test'}/p{p}/{n + 1}_c{c}.bmp")
    assert any("'p1'" in text for text in concerns(open_dataset(tmp_path, DataConfig())))


def test_one_person_is_no_validation_split(rows, table):
    manifest = table([(*row[:3], "val" if row[1] == 1 else row[3]) for row in rows])
    assert len(draw_identities([open_dataset(manifest, DataConfig())], 0.1, 0, 0).validation) == 2
