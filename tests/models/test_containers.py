"""Every container at its real size, with stand-in weights: reading, inspecting and converting."""

import json
import shutil
from dataclasses import replace
from functools import cached_property

import containers
import numpy as np
import pytest
import safetensors.numpy
import torch
from containers import RESOURCES, assert_same, frame_records, make_dll, sha256

import relume
from relume.cli import app
from relume.models import e4m3, store
from relume.models.importers import records
from relume.models.importers.container import RESOURCE_HASHES

pytestmark = pytest.mark.xdist_group("containers")  # the networks are costly to make


class Network:
    def __init__(self, blocks, named, model):
        self.blocks, self.records, self.model = blocks, named, model

    @cached_property
    def decoded(self):
        return containers.decode(self.records, self.blocks)


@pytest.fixture(scope="module")
def large(records_71, model_71):
    return Network(71, records_71, model_71)


@pytest.fixture(scope="module")
def small(records_31, model_31):
    return Network(31, records_31, model_31)


@pytest.fixture(params=["large", "small"])
def network(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def path(tmp_path):
    """A name that says nothing of the content. The files are too large to leave behind."""
    yield tmp_path / "weights"
    shutil.rmtree(tmp_path)


def run(*arguments):
    app(list(map(str, arguments)), exit_on_error=False)


def inspect(capsys, source):
    run("inspect", source, "--json")
    return json.loads(capsys.readouterr().out)


def test_a_resource_has_the_published_figures(network, path, capsys, caplog):
    data = frame_records(dict(sorted(network.records.items())))
    path.write_bytes(data)
    report = inspect(capsys, path)
    figures = [report[key] for key in ("blocks", "records", "payload_bytes", "parameters")]
    assert [*figures, len(data)] == {
        71: [71, 153, 147_683_778, 145_755_123, 147_695_410],
        31: [31, 77, 113_887_490, 113_342_375, 113_893_343],
    }[network.blocks]
    assert (report["container"], report["network"]) == ("resource", f"nvidia-{network.blocks}")
    listed = {r["name"]: r["bytes"] for block in report["map"] for r in block["records"]}
    assert listed == {name: len(payload) for name, payload in network.records.items()}
    assert round(report["map"][0]["macs"] / 1e9, 2) == 37.37
    assert sum(block["macs"] for block in report["map"]) == report["macs"]
    assert report["hashes"][1] == {"of": "resource", "sha256": sha256(data), "known_as": None}
    assert "unknown SHA-256" in caplog.text


@pytest.mark.slow
def test_a_dll_with_one_network_and_a_known_hash(large, path, monkeypatch, capsys, caplog):
    resource = frame_records(large.records)
    monkeypatch.setitem(RESOURCE_HASHES, sha256(resource), "the stand-in")
    path.write_bytes(make_dll({"WEIGHTS_HT": resource}))
    assert_same(relume.load_model(path), large.model)
    run("inspect", path)
    assert "resource: the stand-in" in capsys.readouterr().out
    assert not caplog.text
    with pytest.raises(relume.RelumeError, match="holds only nvidia-71"):
        relume.load_model(f"{path}:31")


@pytest.mark.slow
def test_a_dll_with_both_networks(large, small, path, caplog):
    resources = {RESOURCES[n.blocks]: frame_records(n.records) for n in (large, small)}
    path.write_bytes(make_dll(resources | {"WEIGHTS_NEXT": b"ab", "ICON": b"cd"}))
    assert_same(relume.load_model(path), small.model)  # the original's default
    assert_same(relume.load_model(f"{path}:71"), large.model)
    assert "WEIGHTS_NEXT" in caplog.text
    assert "ICON" not in caplog.text
    with pytest.raises(relume.RelumeError, match="End the name with :71 or :31"):
        relume.load_model(f"{path}:72")


def test_an_opendlss_folder(network, path):
    containers.write_opendlss(path, network.records, network.blocks)
    assert_same(relume.load_model(path), network.model)


def test_mlx_packed(network, path):
    containers.write_packed(path, network.records, network.blocks)
    assert_same(relume.load_model(path), network.model)


@pytest.mark.slow
def test_mlx_logical_and_its_package(network, path):
    tensors = containers.logical_tensors(network.decoded)
    assert len(tensors) == {71: 649, 31: 281}[network.blocks]
    path.mkdir()
    containers.write_logical(path / "weights.safetensors", tensors)
    model = relume.load_model(path / "weights.safetensors")
    assert_same(model, network.model)
    assert records.encode(model) == network.records
    containers.write_package_manifest(path)
    assert_same(relume.load_model(path), network.model)


def test_a_checkpoint_of_records(network, path):
    containers.write_checkpoint(path, network.records)
    assert_same(relume.load_model(path), network.model)


@pytest.mark.parametrize(("size", "precision"), [("large", "fp16"), ("small", "fp8")])
@pytest.mark.slow
def test_a_checkpoint_of_tensors(request, size, precision, path):
    network = request.getfixturevalue(size)
    state = containers.state_dict(network.decoded, precision)
    assert len(state) == {71: 640, 31: 272}[network.blocks]
    containers.write_checkpoint(path, state=state)
    assert_same(relume.load_model(path), network.model)


def test_a_fine_tuned_file_keeps_its_values_until_it_is_packed(small, path, caplog):
    tensors = containers.logical_tensors(small.decoded)
    tuned = tensors["block1.layer0.weight1"]
    tuned[3, 5] = 1.07
    containers.write_logical(path, tensors)
    model = relume.load_model(path)
    assert model.precision == "float"
    np.testing.assert_array_equal(model.tensors["blocks.1.w1"], tuned)
    packed = records.encode(model)
    assert "1 of nvidia-31's parameters were rounded" in caplog.text
    assert [name for name in packed if packed[name] != small.records[name]] == [
        "block1.layer0.layer"
    ]
    code = packed["block1.layer0.layer"][containers.fp8_positions(128)[3, 5]]
    assert e4m3.VALUES[code] == 1.125


def test_a_round_trip_keeps_the_order_and_even_the_bytes_that_nothing_reads(small, path):
    named = dict(reversed(small.records.items()))
    output = bytearray(named["block30.layer0.layer"])
    output[8192:8208] = range(1, 17)  # padding
    output[20784:] = bytes(range(64)) * 16  # the head, with its twelve spare columns
    original = frame_records(named | {"block30.layer0.layer": bytes(output)})
    path.write_bytes(original)
    ours = path.with_suffix(".safetensors")
    run("convert", path, "-o", ours)
    back = path.with_suffix(".BIN")
    run("convert", ours, "-o", back)
    assert back.read_bytes() == original


@pytest.mark.slow
def test_converting_for_the_other_ports(small, path):
    store.save(small.model, path)
    packed = path.with_name("packed")
    run("convert", path, "-o", packed, "--to", "mlx-packed")
    assert {k: v.tobytes() for k, v in safetensors.numpy.load_file(packed).items()} == small.records
    folder = path.with_name("folder")
    run("convert", packed, "-o", folder, "--to", "opendlss")
    manifest = json.loads((folder / "manifest.json").read_text())
    stages = {s["id"]: (folder / "model" / s["file"]).read_bytes() for s in manifest["stages"]}
    assert list(stages) == list(containers.STAGES.values())
    for t in manifest["tensors"]:
        assert t["stage"] == containers.stage_of(containers.large_number(t["name"], 31))
        payload = stages[t["stage"]][t["stageOffset"] : t["stageOffset"] + t["byteLength"]]
        assert payload == small.records[t["name"]]
    assert_same(relume.load_model(folder / "manifest.json"), small.model)
    assert {file.name for file in path.parent.iterdir()} == {"weights", "packed", "folder"}


def test_a_value_that_no_record_holds_is_refused(small):
    tensors = small.model.tensors | {"blocks.0.ffn_skip": np.full(32, 1e5, np.float32)}
    with pytest.raises(relume.RelumeError, match=r"blocks\.0\.ffn_skip reaches 100000"):
        records.encode(replace(small.model, tensors=tensors))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"block3.layer0.layer": None}, "'block3.layer0.layer' is missing"),
        ({"extra": b"ab"}, "'extra' is unknown"),
        ({"block1.layer0.layer": None, "block01.layer0.layer": b""}, "missing and .* unknown"),
        ({"block1.layer0.layer": b"ab"}, "2 bytes, not 20672"),
        ({"block1.layer0.layer": bytes(20674)}, "20674 bytes, not 20672"),
        ({"block1.layer0.layer": b"\x7f" + bytes(20671)}, "blocks.1.w1 holds NaN"),
        ({"block1.layer0.layer": b"\xff" + bytes(20671)}, "blocks.1.w1 holds NaN"),
        ({"block30.layer0.blend_scale": b"\x00\x7e"}, "blend scale is nan"),
    ],
)
def test_wrong_records_are_named(records_31, change, cause):
    with pytest.raises(relume.RelumeError, match=cause):
        records.decode({k: v for k, v in (records_31 | change).items() if v is not None})


def test_tensors_with_the_right_names_and_wrong_shapes_are_refused(small, path):
    names = [(record.rpartition(".")[0], *rest) for record, *rest, _ in small.decoded]
    logical = [f"{prefix}.{name}" for prefix, _, _, name in names if name != "head"]
    logical += ["block30.layer0.out_gain", "block30.layer0.out_conv_weight"]
    containers.write_logical(path, {name: np.zeros(1, np.float16) for name in logical})
    with pytest.raises(relume.RelumeError, match=r"weight1 has shape \[1\], not \[32, 128\]"):
        relume.load_model(path)
    vast = torch.zeros(1).expand(2**20, 2**20)  # a few bytes in the file
    state = {f"blocks.{number}.{name}": vast for _, number, name, _ in names if name}
    containers.write_checkpoint(path, state=state)
    with pytest.raises(relume.RelumeError, match=r"has shape \[1048576, 1048576\]"):
        relume.load_model(path)
    vast = torch.zeros(1, dtype=torch.uint8).expand(2**40)
    torch.save({"native_records": dict.fromkeys(small.records, vast)}, path)
    with pytest.raises(relume.RelumeError, match=f"{2**40} bytes, not 21696"):
        relume.load_model(path)


def test_a_checkpoint_whose_records_fail_their_hashes_is_refused(small, path):
    zero = torch.zeros(1, dtype=torch.uint8)
    native = {name: zero.expand(len(payload)) for name, payload in small.records.items()}
    hashes = {"block0.layer0.layer": sha256(small.records["block0.layer0.layer"])}
    torch.save({"native_records": native, "metadata": {"native_record_sha256": hashes}}, path)
    with pytest.raises(relume.RelumeError, match=r"block0\.layer0\.layer does not have the SHA"):
        relume.load_model(path)
