from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from containers import assert_same, frame_records, make_dll
from support import FIXTURES, relative_rms, small_model

import relume
from relume.models import e4m3, registry, store


def test_our_format_round_trips(tmp_path):
    model = replace(small_model(), credits="Zoë", controls=frozenset({"tone", "style"}))
    store.save(model, tmp_path / "m.safetensors")
    loaded = relume.load_model(tmp_path / "m.safetensors")
    assert_same(loaded, model)
    assert (loaded.name, loaded.credits, loaded.controls) == (model.name, "Zoë", model.controls)


def test_a_float_model_that_names_no_controls_has_tone_and_structure():
    assert relume.load_model(FIXTURES / "model-v1.safetensors").controls == {"tone", "structure"}


def test_the_optional_keys_of_version_1_still_open():
    model = relume.load_model(FIXTURES / "model-v1-optional.safetensors")
    assert model.controls == {"skin", "tone"}
    assert list(model.unread.items()) == [("second", b"\xeb\x39"), ("first", b"")]


def test_a_bare_name_stands_for_the_highest_number(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_SHIPPED", tmp_path)
    for name in ("default-2", "default-10", "default-9", "fast-1"):
        store.save(replace(small_model(), name=name), tmp_path / f"{name}.safetensors")
    names = [relume.load_model(name).name for name in ("default", "fast", "default-2")]
    assert names == ["default-10", "fast-1", "default-2"]


@pytest.mark.parametrize("name", ["default-1", "default-2", "default-3", "glow-1", "glow"])
def test_a_retired_model_is_named_with_where_to_get_it(name):
    with pytest.raises(relume.RelumeError, match=rf"git show 40a68e3:\S*/{name}\S*safetensors"):
        relume.load_model(name)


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
        (make_dll({"WEIGHTS_HT": frame_records({"a": bytes(64)})})[:-9], "cut short"),
        (frame_records({"block0.layer0.layer": bytes(64)})[:-9], "not the length they declare"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (safetensors.numpy.save({"a": np.zeros(9)})[:-9], "cut short"),
        (safetensors.numpy.save({"a": np.zeros(1)}), "not a Relume model"),
        (safetensors.numpy.save({}, {"format": "relume-model", "version": "2"}), "Upgrade Relume"),
        (safetensors.numpy.save({}, {"format": "relume-model", "version": "1"}), "lacks 'name'"),
    ],
    ids=range(11),
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(relume.RelumeError, match=cause):
        relume.load_model(tmp_path / "file")


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(relume.RelumeError, match=r"default, default-\d"):
        relume.load_model("defualt")


def test_e4m3_agrees_with_pytorch():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    np.testing.assert_array_equal(e4m3.VALUES, codes.float())
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)].astype(np.float32)
    want = torch.tensor(halves).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(e4m3.nearest(halves), want)


@pytest.mark.parametrize("shape", [(1,), (3, 5), (302, 301)])
def test_widening_is_a_look_up(shape):
    codes = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8).T
    np.testing.assert_array_equal(e4m3.widen(codes), e4m3.VALUES[codes])


def test_only_e4m3_values_have_codes():
    codes = np.delete(np.arange(256, dtype=np.uint8), [0x7F, 0xFF])
    for dtype in (np.float16, np.float32):
        np.testing.assert_array_equal(e4m3.codes(e4m3.VALUES[codes].astype(dtype)), codes)
    for value in (1.0625, 1 + 2**-20, 480, 1e9, 1e-20, np.inf, np.nan):
        assert e4m3.has_nan(e4m3.codes(np.float32([1, value])))


def test_the_digest_follows_the_weights_and_not_the_name():
    model = small_model()
    other = model.tensors | {"blocks.0.ffn_skip": model.tensors["blocks.0.ffn_skip"] * 2}
    assert model.digest() == replace(model, name="other").digest()
    assert model.digest() != replace(model, tensors=other).digest()
