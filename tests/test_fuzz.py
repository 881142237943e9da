"""Our parsers read back what was written, and give a result or an InputError for anything else."""

import csv
import io
import json
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SIZE, arch_of

from reid_nas import InputError
from reid_nas.arch import load_architecture
from reid_nas.config import Config
from reid_nas.config_files import flattened, load_config, parse_overrides, save_config
from reid_nas.data.folders import parse_name
from reid_nas.data.manifest import COLUMNS, read_manifest
from reid_nas.models.cost import checked

many = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)))
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 40)
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["skip", "backbone", "pool", "auto"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


@many
@given(
    st.integers(-1, 10**30), st.integers(0, 999), st.integers(1, 6), made_of("s1", "_", "_c3", ".jpg", "٣")
)
def test_a_file_name_gives_its_person_and_camera(pid, camera, width, rest):
    crop = parse_name(f"0007_c7/{pid:0{width}}_c{camera:0{width}}_{rest.replace('/', '')}")
    assert (crop.pid, crop.camid) == (str(pid), str(camera))


@many
@given(st.sampled_from(["", "-2", "٣", "a1", " 1", "1_", "1.5"]), made_of("0001", "_c", "2", ".jpg"))
def test_any_other_file_name_is_refused(pid, rest):
    with pytest.raises(InputError, match="no known pattern"):
        parse_name(f"0007_c7/{pid}_c1{rest.replace('/', '')}")


labels = st.text('ab01 ,;|\t"\n\\é张', max_size=5).map(lambda text: f"x{text}x")
tables = st.lists(
    st.tuples(labels, labels, st.sampled_from(["train", "query", "gallery"])), min_size=1, max_size=5
).map(lambda rows: [(f"{n}.jpg", *row) for n, row in enumerate(rows)])
dialects = st.fixed_dictionaries(
    {"delimiter": st.sampled_from(",;\t|"), "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
)


def saved(rows, dialect, order=range(4)):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([row[n] for n in order] for row in [COLUMNS, *rows])
    return text.getvalue()


@many
@given(tables, dialects, st.permutations(range(4)), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_manifest_reads_back(tmp_path, rows, dialect, order, encoding):
    (tmp_path / "m.csv").write_bytes(saved(rows, dialect, order).encode(encoding))
    splits = read_manifest(tmp_path / "m.csv").splits()
    assert rows == sorted(
        (os.path.basename(crop.path), crop.pid, crop.camid, split)
        for split in splits
        for crop in splits[split]
    )


@many
@given(
    tables,
    dialects,
    st.integers(0, 300),
    st.integers(0, 3),
    made_of(",", '"', "\n", "\r", "\0", "..\\"),
    st.binary(max_size=2),
)
def test_a_damaged_manifest_raises_nothing_but_input_errors(tmp_path, rows, dialect, at, lost, text, raw):
    whole = saved(rows, dialect).encode()
    (tmp_path / "m.csv").write_bytes(whole[:at] + text.encode() + raw + whole[at + lost :])
    with suppress(InputError):
        read_manifest(tmp_path / "m.csv")


@many
@given(
    st.sampled_from(
        [*flattened(Config()), "train", "train.lr.x", ".", "model.space.stages", "model.space.version"]
    ),
    values.map(json.dumps)
    | made_of(
        "[", "{", "}", ": ", "&a ", "*a", "!!", "int ", "1e9", "0x", "2020-13-45", "<<", "?", "9" * 5000
    ),
)
def test_overrides(tmp_path, key, text):
    try:
        config = load_config("cpu", parse_overrides([f"{key}={text}"]))
    except InputError:
        return
    save_config(config, tmp_path / "c.yaml")
    assert load_config(tmp_path / "c.yaml") == config


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@many
@given(st.data(), values)
def test_architectures(tmp_path, data, value):
    content = arch_of({"operation": "switch"}, {"attention": "self_attention"}).model_dump(mode="json")
    node, key = data.draw(st.sampled_from(list(places(content))))
    node[key] = value
    (tmp_path / "arch.json").write_text(json.dumps(content))
    try:
        arch = checked(load_architecture(str(tmp_path), "architectures").at_size(SIZE))
    except InputError:
        return
    arch.save(tmp_path / "arch.json")
    assert load_architecture(str(tmp_path), "architectures") == arch
    assert not arch.derive(arch.first_path()).choices()
