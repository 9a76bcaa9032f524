import struct
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES, relative_rms, small_model

import relume
from relume.network.layout import NVIDIA_31, NVIDIA_71
from relume.weights import dll, e4m3, load, records, resource, store


def frame_records(named):
    parts = []
    for name, payload in named.items():
        n = len(payload)
        parts += [
            struct.pack("<Q", len(name)),
            name.encode(),
            struct.pack("<QQQI", n + 40, n + 40, n, 1),
        ]
        parts += [payload, struct.pack("<QQI", 0, 1, n // 2)]
    return b"".join([struct.pack("<Q", 8 + sum(map(len, parts))), *parts])


def make_dll(resources):
    """A PE32+ image whose one section holds `resources` as named RCDATA."""
    address, count, flag = 0x1000, len(resources), 1 << 31

    def node(named, numbered):
        return struct.pack("<12xHH", named, numbered)

    first = 24 + 16 + 8 * count  # each resource then has a language node, a leaf and its name
    tree = node(0, 1) + struct.pack("<II", 10, flag | 24) + node(count, 0)
    tree += b"".join(
        struct.pack("<II", flag | first + 128 * i + 40, flag | first + 128 * i)
        for i in range(count)
    )
    position = first + 128 * count
    for i, (name, data) in enumerate(resources.items()):
        entry = node(0, 1) + struct.pack("<II", 1033, first + 128 * i + 24)
        entry += struct.pack("<II8xH", address + position, len(data), len(name)) + name.encode(
            "utf-16-le"
        )
        tree += entry.ljust(128, b"\0")
        position += len(data)
    head = b"MZ".ljust(0x3C, b"\0") + struct.pack("<I", 64) + b"PE\0\0"
    head += struct.pack("<HH12xHH", 0x8664, 1, 240, 0x2022)
    optional = struct.pack("<H30xII16xII44xI", 0x20B, 0x1000, 0x200, address + position, 0x200, 16)
    head += (optional + struct.pack("<16xII", address, position)).ljust(240, b"\0")
    head += struct.pack("<8sIIII12xI", b".rsrc", position, address, position, 0x200, 0x40000040)
    return b"".join([head.ljust(0x200, b"\0"), tree, *resources.values()])


def assert_same(got, want):
    assert (got.layout, got.precision, got.blend_scale) == (
        want.layout,
        want.precision,
        want.blend_scale,
    )
    assert all(np.array_equal(got.tensors[key], tensor) for key, tensor in want.tensors.items())


def test_published_sizes(records_71, records_31):
    rosters = records.roster(NVIDIA_71), records.roster(NVIDIA_31)
    assert [(len(r), sum(r.values())) for r in rosters] == [(153, 147_683_778), (77, 113_887_490)]
    assert [len(frame_records(r)) for r in (records_71, records_31)] == [147_695_410, 113_893_343]


def test_a_bare_resource_in_any_order(tmp_path, records_71, model_71):
    (tmp_path / "weights").write_bytes(frame_records(dict(sorted(records_71.items()))))
    model = relume.load_model(tmp_path / "weights")
    assert (model.name, model.precision) == ("nvidia-71", "fp8")
    assert_same(model, model_71)


def test_a_dll_gives_the_network_that_the_original_defaults_to(
    tmp_path, records_71, records_31, model_71, model_31
):
    path, resources = tmp_path / "nvngx_dlssnr.dll", {"WEIGHTS_HT": frame_records(records_71)}
    path.write_bytes(make_dll(resources))
    assert_same(relume.load_model(path), model_71)
    path.write_bytes(make_dll(resources | {"WEIGHTS_CC_SMALL_FP8": frame_records(records_31)}))
    assert_same(relume.load_model(str(path)), model_31)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"block3.layer0.layer": None}, "'block3.layer0.layer' is missing"),
        ({"extra": b"ab"}, "'extra' is unknown"),
        ({"block1.layer0.layer": b"ab"}, "2 bytes, not 20672"),
        ({"block1.layer0.layer": b"\x7f" + bytes(20671)}, "blocks.1.w1 holds NaN"),
        ({"block30.layer0.blend_scale": b"\x00\x7e"}, "blend scale is nan"),
    ],
)
def test_wrong_records_are_named(records_31, change, cause):
    with pytest.raises(relume.RelumeError, match=cause):
        records.decode({k: v for k, v in (records_31 | change).items() if v is not None})


def test_our_format_round_trips(tmp_path):
    model = replace(small_model(), credits="Zoë", controls=frozenset({"tone", "style"}))
    store.save(model, tmp_path / "m.safetensors")
    loaded = relume.load_model(tmp_path / "m.safetensors")
    assert_same(loaded, model)
    assert (loaded.name, loaded.credits, loaded.controls) == (model.name, "Zoë", model.controls)


def test_a_float_model_that_names_no_controls_has_tone_and_structure():
    assert relume.load_model(FIXTURES / "model-v1.safetensors").controls == {"tone", "structure"}


def test_a_bare_name_stands_for_the_highest_number(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_SHIPPED", tmp_path)
    for name in ("default-2", "default-10", "default-9", "fast-1"):
        store.save(replace(small_model(), name=name), tmp_path / f"{name}.safetensors")
    names = [relume.load_model(name).name for name in ("default", "fast", "default-2")]
    assert names == ["default-10", "fast-1", "default-2"]


def test_a_version_1_model_still_draws_the_same():
    expected = np.load(FIXTURES / "model-v1.npz")
    engine = relume.create_engine(FIXTURES / "model-v1.safetensors", backend="torch")
    assert relative_rms(engine.run(expected["lanes"]), expected["head"]) < 1e-4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a kind of file"),
        (b"\x80\x04cos\nsystem\n", "not a kind of file"),
        (b"MZ" + bytes(200), "damaged DLL"),
        (make_dll({"OTHER": b"ab"}), "no resource named"),
        (
            make_dll({"WEIGHTS_HT": frame_records({"a": bytes(64)})})[:-9],
            "not the length they declare",
        ),
        (safetensors.numpy.save({"a": np.zeros(1)}), "not a Relume model"),
        (safetensors.numpy.save({}, {"format": "relume-model", "version": "2"}), "Upgrade Relume"),
        (safetensors.numpy.save({}, {"format": "relume-model", "version": "1"}), "lacks 'name'"),
    ],
    ids=range(8),
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(relume.RelumeError, match=cause):
        relume.load_model(tmp_path / "file")


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(relume.RelumeError, match=r"default, default-\d"):
        relume.load_model("defualt")


def damaged(data, span):
    """`data` with a few of its first `span` bytes changed, and perhaps cut short."""

    def apply(changes, cut):
        result = bytearray(data)
        for position, value in changes:
            result[position] = value
        return bytes(result[:cut])

    changes = st.lists(st.tuples(st.integers(0, span - 1), st.integers(0, 255)), max_size=4)
    return st.builds(apply, changes, st.none() | st.integers(0, len(data)))


RESOURCE = frame_records({"first": b"abcd", "second": b"ef"})
DLL = make_dll({"WEIGHTS_HT": RESOURCE})


@given(damaged(RESOURCE, len(RESOURCE)) | damaged(DLL, len(DLL)))
def test_damaged_containers_are_read_or_refused(data):
    try:
        found = resource.split(dll.weight_resource(data) if data[:2] == b"MZ" else memoryview(data))
    except relume.RelumeError:
        assert data not in (RESOURCE, DLL)
    else:
        assert [len(payload) for payload in found.values()] == [4, 2]


@given(data=st.data())
def test_damaged_models_are_read_or_refused(tmp_path_factory, data):
    path, whole = (
        tmp_path_factory.getbasetemp() / "m",
        (FIXTURES / "model-v1.safetensors").read_bytes(),
    )
    path.write_bytes(data.draw(damaged(whole, 1200)))
    try:
        assert relume.load_model(path).tensors
    except relume.RelumeError as error:
        assert path.read_bytes() != whole
        assert str(path) in str(error)


def test_e4m3_agrees_with_pytorch():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    np.testing.assert_array_equal(e4m3.VALUES, codes.float())
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)].astype(np.float32)
    want = torch.tensor(halves).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(e4m3.nearest(halves), want)
