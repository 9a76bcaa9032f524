"""Damaged and hostile weight files are refused, under a cap on memory."""

import copy
import io
import json
import os
import struct
import sys
import zipfile
from pathlib import Path

import containers
import numpy as np
import pytest
import safetensors.numpy
import torch
from containers import frame_records, make_dll
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import FIXTURES

import relume
from relume.models.importers import dll, opendlss, records

RECORDS = {
    "block0.layer0.layer": b"abcd",
    "block1.layer0.layer": b"ef",
    "block3.layer0.layer": b"gh",
}
RESOURCE = frame_records(RECORDS)
DLL = make_dll({"WEIGHTS_HT": RESOURCE})
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def memory_cap():
    """256 MB more than the process has, where the system can hold it to that."""
    if sys.platform != "linux":
        yield
        return
    import resource as system

    limits = system.getrlimit(system.RLIMIT_AS)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * system.getpagesize() + (256 << 20)
    if limits[0] == system.RLIM_INFINITY or cap < limits[0]:
        system.setrlimit(system.RLIMIT_AS, (cap, limits[1]))
    yield
    system.setrlimit(system.RLIMIT_AS, limits)


def refusal(path):
    with pytest.raises(relume.RelumeError) as caught:
        relume.load_model(path)
    error = caught.value
    while error:
        assert not isinstance(error, MemoryError)
        error = error.__cause__
    assert str(path) in str(caught.value)
    return str(caught.value)


def damaged(data, span=None):
    """`data` with a few runs among its first `span` bytes changed, and perhaps cut short."""

    def apply(changes, cut):
        result = bytearray(data)
        for position, run in changes:
            result[position : position + len(run)] = run
        return bytes(result[: len(data)][:cut])

    runs = st.binary(min_size=1, max_size=1) | st.sampled_from([b"\xff" * 4, b"\xff" * 8, bytes(8)])
    changes = st.lists(st.tuples(st.integers(0, (span or len(data)) - 1), runs), max_size=4)
    return st.builds(apply, changes, st.none() | st.integers(0, len(data)))


def checkpoint(content):
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


def rezipped(data, pickle):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickle if name.endswith("data.pkl") else old.read(name))
    return out.getvalue()


CHECKPOINT = checkpoint({"native_records": {"block0.layer0.layer": torch.zeros(4).byte()}})
PICKLE = zipfile.Path(io.BytesIO(CHECKPOINT), "archive/data.pkl").read_bytes()
PACKED = safetensors.numpy.save(
    {name: np.frombuffer(payload, np.uint8) for name, payload in RECORDS.items()},
    {"format": "dlssnr-WEIGHTS_HT-packed-u8-v2"},
)


@given(damaged(RESOURCE) | damaged(DLL))
@pytest.mark.slow
def test_damaged_framing_is_read_or_refused(data):
    try:
        framed = dll.weight_resources(data)["nvidia-71"] if data[:2] == b"MZ" else memoryview(data)
        found = records.split_resource(framed)
    except relume.RelumeError:
        assert data not in (RESOURCE, DLL)
    else:
        assert [len(payload) for payload in found.values()] == [4, 2, 2]


@with_fixtures
@given(
    damaged(DLL)
    | damaged(PACKED)
    | damaged(CHECKPOINT)
    | damaged(PICKLE).map(lambda pickle: rezipped(CHECKPOINT, pickle))
)
@pytest.mark.slow
def test_damaged_containers_are_refused(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert "Cannot load" in refusal(tmp_path / "file")


@with_fixtures
@given(data=st.data())
def test_damaged_models_are_read_or_refused(tmp_path, data):
    path, whole = tmp_path / "model", (FIXTURES / "model-v1.safetensors").read_bytes()
    path.write_bytes(data.draw(damaged(whole, 1200)))
    try:
        assert relume.load_model(path).tensors
    except relume.RelumeError:
        assert path.read_bytes() != whole
        refusal(path)


def test_a_tree_of_many_long_names_is_refused_within_the_cap(tmp_path):
    """Each name overlaps the others and claims 65,535 letters: 4 GB if all were decoded."""
    count, flag = 30_000, 1 << 31
    names = 40 + 8 * count
    tree = struct.pack("<12xHHII12xHH", 0, 1, 10, flag | 24, count, 0)
    tree += b"".join(struct.pack("<II", flag | names + 2 * i, 0) for i in range(count))
    (tmp_path / "file").write_bytes(containers.dll_around(tree + b"\xff" * (1 << 18)))
    assert "no resource named" in refusal(tmp_path / "file")


def test_a_record_that_comes_twice_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(RESOURCE.replace(b"block1", b"block0"))
    assert "record at byte 87 of its weights is damaged" in refusal(tmp_path / "file")


@pytest.mark.parametrize("start", [b"MZ", b"PK\3\4", (2**31).to_bytes(8, "little")])
def test_a_vast_file_is_refused_unread(tmp_path, start):
    with (tmp_path / "file").open("wb") as file:
        file.write(start)
        file.truncate(2**31)
    assert "the limit is 1,073,741,824" in refusal(tmp_path / "file")
    (tmp_path / "file").unlink()


def test_an_oversized_tensor_is_refused_unread(tmp_path):
    """Mapping the file takes most of the cap, so a copy of the tensor would pass it."""
    whole, extra = (FIXTURES / "model-v1.safetensors").read_bytes(), 160 << 20
    start = 8 + int.from_bytes(whole[:8], "little")
    offsets = [len(whole) - start, len(whole) - start + extra]
    vast = {"vast": {"dtype": "U8", "shape": [extra], "data_offsets": offsets}}
    header = json.dumps(json.loads(whole[8:start]) | vast).encode()
    with (tmp_path / "file").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + whole[start:])
        file.truncate(file.tell() + extra)
    assert "'vast' is unknown" in refusal(tmp_path / "file")
    (tmp_path / "file").unlink()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "manifest.json")
    os.mkfifo(tmp_path / "weights")
    assert "It is a device or a pipe" in refusal(tmp_path / "weights")
    assert "is missing from" in refusal(tmp_path)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_runs_no_code(tmp_path):
    path, trace = tmp_path / "file", tmp_path / "trace"
    path.write_bytes(checkpoint({"metadata": Calls(os.mkdir, str(trace))}))
    assert "mkdir', and Relume runs no code" in refusal(path)
    path.write_bytes(checkpoint({"metadata": Calls(bytearray, 2**33)}))
    assert "runs no code" in refusal(path)
    # This name passes the first look, so PyTorch's restricted loader has to stop it.
    name = b"X" + len(bytes(trace)).to_bytes(4, "little") + bytes(trace)
    path.write_bytes(rezipped(CHECKPOINT, b"\x80\x02ctorch\nsave\n(K\x01" + name + b"tR."))
    assert "more than tensors" in refusal(path)
    assert not trace.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (checkpoint([1]), "neither native_records nor a state_dict"),
        (checkpoint({"state_dict": {"a": 1}}), "other than named tensors"),
        (checkpoint({"state_dict": {"a": torch.zeros(1)}}), "'a' is unknown"),
        (CHECKPOINT[:-30], "damaged ZIP"),
        (CHECKPOINT.replace(b"data.pkl", b"data.txt"), "no PyTorch checkpoint"),
        (rezipped(CHECKPOINT, b"N" * 2**22), "the limit is"),
        (safetensors.numpy.save({}, {"format": "dlssnr-logical-v17"}), "earlier versions"),
        (PACKED.replace(b"[4,6]", b"[3,5]"), "damaged"),  # two tensors overlap
    ],
    ids=range(8),
)
def test_the_cause_is_named(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    assert cause in refusal(tmp_path / "file")


@pytest.fixture
def folder(tmp_path):
    """A small OpenDLSS-NR folder and its manifest, with a copy of a stage file outside it."""
    manifest = containers.write_opendlss(tmp_path / "folder", RECORDS, 31)
    (tmp_path / "outside.bin").write_bytes(b"abcdef")
    return tmp_path / "folder", manifest


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("stages", {"file": "../../outside.bin"}, "leads out of"),
        ("stages", {"file": "..\\..\\outside.bin"}, "leads out of"),
        ("stages", {"file": "../manifest.json"}, "leads out of"),
        ("stages", {"file": "{outside}"}, "leads out of"),
        ("stages", {"file": "a\0b"}, "not a file's name"),
        ("stages", {"file": "stages"}, "is missing from"),
        ("stages", {"packedByteLength": 7}, "6 bytes, not the listed 7"),
        ("stages", {"sha256": "0" * 64}, "does not have the SHA-256"),
        ("stages", {"id": "encoder64"}, "'encoder64' twice"),
        ("tensors", {"stageOffset": 1}, "overlap"),
        ("tensors", {"stageOffset": -1}, "'stageOffset' is missing or wrong"),
        ("tensors", {"byteLength": 2**62}, "runs past the end"),
        ("tensors", {"stage": "other"}, "not a stage"),
        ("tensors", {"sha256": "0" * 64}, "does not have the SHA-256"),
        ("tensors", {"name": "block1.layer0.layer"}, "twice"),
        ("tensors", {"name": "block0.layer0.Layer"}, "'block0.layer0.Layer' is unknown"),
    ],
)
def test_a_wrong_manifest_is_refused(folder, section, change, cause):
    path, manifest = folder
    manifest[section][0] |= change
    outside = (path.parent / "outside.bin").as_posix()
    (path / "manifest.json").write_text(json.dumps(manifest).replace("{outside}", outside))
    assert cause in refusal(path)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
@pytest.mark.parametrize("name", ["model/stages/encoder32.bin", "model/stages", "model"])
def test_a_link_may_not_leave_the_folder(folder, name):
    path, _ = folder
    (path / name).symlink_to((path / name).rename(path.parent / "moved"))
    assert "leads out of" in refusal(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_is_read(folder, encoding):
    path, manifest = folder
    saved = json.dumps(manifest, indent=1).replace("stages/", "stages\\\\").replace("\n", "\r\n")
    (path / "manifest.json").write_bytes(saved.encode(encoding))
    assert "the nearest known network" in refusal(path)  # it got as far as counting the records


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ("[" * 10**5, "not JSON"),
        ("[]", "not a JSON object"),
        (" " * 2**23, "the limit is"),
        ("{}", "neither"),
        ('{"format": "opendlss-fp16-sm75-v1"}', "a cache"),
        ('{"architecture": "mlxdlss.pixel-affine.v1"}', "another architecture"),
        (
            '{"architecture": "mlxdlss.neural-rendering-transformer.v1",'
            ' "weights": {"file": "../outside.bin"}}',
            "leads out of",
        ),
    ],
    ids=range(7),
)
def test_other_folders_are_refused(folder, manifest, cause):
    (folder[0] / "manifest.json").write_text(manifest)
    assert cause in refusal(folder[0])


def test_a_package_must_have_its_listed_hash(tmp_path):
    (tmp_path / "weights.safetensors").write_bytes(PACKED)
    containers.write_package_manifest(tmp_path)
    (tmp_path / "weights.safetensors").write_bytes(PACKED[:-1] + b"?")
    assert "does not have the SHA-256" in refusal(tmp_path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 8) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@with_fixtures
@given(data=st.data())
def test_any_manifest_is_read_or_refused(folder, data):
    path, manifest = folder[0], copy.deepcopy(folder[1])
    entries = [manifest, *manifest["stages"], *manifest["tensors"]]
    for entry in data.draw(st.lists(st.sampled_from(entries), max_size=2)):
        entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(JSON)
    try:
        found = opendlss.read_records(path.resolve(), manifest)
    except relume.RelumeError:
        assert manifest != folder[1]
    else:
        assert all(bytes(payload) in b"abcdef gh" for payload in found.values())
        assert sum(map(len, found.values())) <= 8
