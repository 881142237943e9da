"""Whatever our parsers are given, the outcome is a result or an InputError."""

import json
import os
import re
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st
from support import SIZE, arch_of

from reid_nas import InputError
from reid_nas.arch import load_architecture
from reid_nas.config import Config
from reid_nas.config_files import flattened, load_config, parse_overrides, save_config
from reid_nas.data.folders import parse_name
from reid_nas.data.manifest import read_manifest
from reid_nas.models.shapes import prune_attention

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
@given(made_of("0001", "-1", "_c", "2", "s1", "_", ".jpg", "٣", "9" * 5000))
def test_file_names(name):
    with suppress(InputError):
        crop = parse_name(f"0007_c7/{name}")
        assert re.match(f"-?0*{crop.pid.lstrip('-')}_c0*{crop.camid}", os.path.basename(name), re.IGNORECASE)


@many
@given(
    st.sampled_from(["", "path,pid,camid,split\n", "pid;path\r"]),
    made_of("a.jpg", ",", ";", '"', "\n", "\r", "train", "\0", "..\\"),
    st.binary(max_size=2),
)
def test_manifests(tmp_path, header, body, tail):
    (tmp_path / "m.csv").write_bytes((header + body).encode() + tail)
    with suppress(InputError):
        crops = [crop for split in read_manifest(tmp_path / "m.csv").splits().values() for crop in split]
        assert crops and all(crop.pid and crop.path for crop in crops)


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
        arch = prune_attention(load_architecture(str(tmp_path), "architectures"), SIZE)
    except InputError:
        return
    arch.save(tmp_path / "arch.json")
    assert load_architecture(str(tmp_path), "architectures") == arch
    assert not arch.derive(arch.first_path()).choices()
