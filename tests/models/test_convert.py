"""`relume convert` and `relume inspect` on Relume's own models."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest
from containers import assert_same, write_opendlss
from support import small_model

import relume
from relume.cli import app
from relume.models import store


def run(*arguments):
    app(list(map(str, arguments)), exit_on_error=False)


@pytest.fixture
def source(tmp_path):
    store.save(small_model(), tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


def test_a_shipped_model_converts_by_name(tmp_path):
    run("convert", "default", "-o", tmp_path / "new/m.safetensors")
    assert_same(relume.load_model(tmp_path / "new/m.safetensors"), relume.load_model())


def test_the_same_model_always_gives_the_same_file(source):
    again = source.with_name("again.safetensors")
    run("convert", source, "-o", again)
    assert again.read_bytes() == source.read_bytes()


@pytest.mark.parametrize(("flags", "precision"), [((), "float"), (("--precision", "fp8"), "fp8")])
def test_an_onnx_file_says_what_it_holds(source, flags, precision):
    run("convert", source, "-o", source.with_suffix(".onnx"), *flags)
    metadata = {p.key: p.value for p in onnx.load(source.with_suffix(".onnx")).metadata_props}
    assert (metadata["precision"], metadata["blend_scale"]) == (precision, "0.75")


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("out.bin", (), "a layout of its own"),
        ("out", ("--to", "opendlss"), "a layout of its own"),
        ("out.txt", (), "does not say what to write"),
        ("out.safetensors", ("--precision", "fp8"), "Only an ONNX graph"),
        ("old.onnx", (), "exists already"),
        ("old.onnx", ("--to", "opendlss", "--overwrite"), "never replaced"),
        ("in.safetensors", ("--overwrite",), "would replace the input"),
    ],
)
def test_a_refusal_changes_no_file(source, output, flags, cause):
    source.with_name("old.onnx").write_bytes(b"old")
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    with pytest.raises(relume.RelumeError, match=cause):
        run("convert", source, "-o", source.with_name(output), *flags)
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before


@pytest.mark.parametrize("source", ["", "manifest.json"])
def test_no_file_of_an_input_folder_is_replaced(tmp_path, source):
    write_opendlss(tmp_path, {"block0.layer0.layer": b"ab"}, 71)
    stage = tmp_path / "model/stages/encoder32.bin"
    with pytest.raises(relume.RelumeError, match="would replace the input"):
        run("convert", tmp_path / source, "-o", stage, "--overwrite")


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is another error there")
def test_a_narrow_encoding_and_a_closed_pipe_give_no_traceback(source):
    store.save(replace(small_model(), name="Zoë"), source)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "relume", "inspect", source],
        stdout=writer,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        check=False,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_inspect_counts_a_tensor_as_a_record(source, capsys):
    run("inspect", source, "--json", "--size", "60x30")
    report, tensors = json.loads(capsys.readouterr().out), small_model().tensors.values()
    assert (report["container"], report["blocks"], report["field"]) == ("relume", 6, [64, 32])
    assert report["records"] == len(tensors)
    assert report["payload_bytes"] == sum(tensor.nbytes for tensor in tensors)
    assert report["parameters"] == sum(tensor.size for tensor in tensors)


def test_a_files_text_never_commands_the_terminal(source, capsys):
    store.save(replace(small_model(), name="\x1b[2J[bold]", credits="\x07"), source)
    run("inspect", source)
    table = capsys.readouterr().out
    assert r"\x1b[2J[bold]" in table
    assert "adapter[64x32]" in table
    assert not {"\x1b", "\x07"} & set(table)
