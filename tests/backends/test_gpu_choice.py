"""`auto` and `relume doctor`, on machines that are made to look as if they had a GPU."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support import relume_command, small_model

from relume import RelumeError, create_engine, system
from relume.backends import select
from relume.backends.torch import device
from relume.cli import diagnostics
from relume.cli.diagnostics import doctor as doctor_command

MODEL = small_model()
linux = pytest.mark.skipif(sys.platform != "linux", reason="it lays out Linux's device files")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """With these driver files, and a PyTorch whose version.py says this."""

    def make(files, version):
        for name in files:
            (tmp_path / name).mkdir(parents=True)
        (tmp_path / "version.py").write_text(f"__version__ = '2.11.0'\n{version}\n")
        spec = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(system, "_ROOT", tmp_path)
        monkeypatch.setattr(system, "find_spec", lambda _: spec)

    return make


CUDA = "cuda: Optional[str] = '12.8'\nhip: Optional[str] = None\nxpu: Optional[str] = None"
ROCM = "cuda: Optional[str] = None\nhip: Optional[str] = '7.1.2'"
CPU = "cuda: Optional[str] = None\nhip: Optional[str] = None"


@linux
@pytest.mark.parametrize(
    ("files", "version", "asks_pytorch"),
    [
        ([], CUDA, False),
        (["dev/nvidiactl"], CPU, False),
        (["sys/module/i915"], CUDA, False),
        (["dev/nvidiactl"], CUDA, True),
        (["dev/dxg"], CUDA, True),
        (["dev/kfd"], ROCM, True),
        (["sys/module/xe"], "xpu = '20250301'", True),
    ],
)
def test_pytorch_is_asked_only_with_a_driver_that_fits(
    monkeypatch, machine, files, version, asks_pytorch
):
    machine(files, version)
    monkeypatch.setitem(sys.modules, "torch", None)  # importing it now fails
    if asks_pytorch:
        with pytest.raises(ImportError):
            system.find_gpu()
    else:
        assert system.find_gpu() is None


def test_the_build_is_read_as_pytorch_itself_tells_it():
    kinds = {kind for kind in ("cuda", "hip", "xpu") if getattr(torch.version, kind)}
    assert system.torch_builds() - {"mps"} == kinds


@pytest.mark.skipif(bool(system.drivers() & system.torch_builds()), reason="there may be a GPU")
def test_auto_imports_no_pytorch_without_a_gpu():
    code = "import relume, sys; print(relume.Renderer().engine.backend, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "native False\n"


@pytest.mark.parametrize(
    ("gpu", "asked", "order"),
    [
        (None, "auto auto", "native cpu"),
        ("cuda", "auto auto", "triton cuda, torch cuda, native cpu"),
        ("mps", "auto auto", "torch mps, native cpu"),
        ("xpu", "auto auto", "torch xpu, native cpu"),
        ("cuda", "auto cpu", "native cpu"),
        ("cuda", "auto cuda:1", "triton cuda:1, torch cuda:1"),
        ("cuda", "native auto", "native cpu"),
        ("cuda", "torch auto", "torch cuda, torch cpu"),
        ("cuda", "torch cuda", "torch cuda"),
        ("cuda", "triton auto", "triton cuda"),
    ],
)
def test_the_order_of_choice(monkeypatch, gpu, asked, order):
    monkeypatch.setattr(select, "find_gpu", lambda: gpu)
    assert ", ".join(map(" ".join, select._options(*asked.split()))) == order


def test_auto_takes_pytorch_on_apples_gpu(monkeypatch, caplog):
    monkeypatch.setattr(select, "find_gpu", lambda: "mps")
    monkeypatch.setattr(device, "check_device", lambda _: torch.device("cpu"))
    engine = create_engine(MODEL, threads=1)
    assert (engine.backend, engine.device, caplog.text) == ("torch", "mps", "")
    assert create_engine(MODEL, precision="exact").backend == "native"


@pytest.mark.skipif(torch.xpu.is_available(), reason="it needs a GPU to be missing")
def test_a_gpu_that_does_not_work_leaves_native_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(select, "find_gpu", lambda: "xpu")
    assert create_engine(MODEL).backend == "native"
    assert "The torch backend cannot be used on xpu, so the native backend runs" in caplog.text


@pytest.mark.parametrize("backend", ["auto", "torch", "triton"])
def test_a_gpu_that_was_asked_for_and_is_missing_is_an_error(caplog, backend):
    with pytest.raises(RelumeError, match=r"cannot use the device 'cuda'|needs triton"):
        create_engine(MODEL, backend=backend, device=torch.device("cuda"))
    assert not caplog.text


@pytest.mark.slow
def test_doctor():
    done = relume_command("doctor", "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    works = {(trial["backend"], trial["device"]): trial["works"] for trial in found["engines"]}
    assert works["native", "cpu"] and works["torch", "cpu"] and not works["triton", "cuda"]
    assert found["video_encoders"]["ffv1"] and "PNG" in found["picture_formats"]
    assert "portable" in found["instruction_sets"]


def test_doctor_tells_of_an_engine_that_draws_wrongly(monkeypatch, capsys):
    monkeypatch.setattr(system, "find_gpu", lambda: "mps")
    monkeypatch.setattr(device, "check_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr("relume.backends.select.usable_cores", lambda: 1)
    monkeypatch.setattr("relume.backends.torch.renderer.cubic", torch.relu)
    doctor_command()
    lines = capsys.readouterr().out.splitlines()
    assert any("torch on mps: It is" in line and "levels off" in line for line in lines)
    assert "The torch engine fails on mps" in lines[-1]
    assert any("native on cpu: works" in line and "auto picks this" in line for line in lines)


@linux
@pytest.mark.parametrize(
    ("files", "version", "gpu", "advice"),
    [
        ([], CPU, None, "nothing to install"),
        (["dev/nvidiactl"], CPU, None, "the CUDA build of PyTorch. Then, for the triton engine"),
        (["dev/kfd"], CUDA, None, "the ROCm build"),
        (["dev/nvidiactl"], CUDA, None, "Update the driver"),
        (["dev/nvidiactl"], CUDA, "cuda", 'pip install ".[gpu]"'),
    ],
)
def test_doctors_advice(monkeypatch, machine, files, version, gpu, advice):
    machine(files, version)
    monkeypatch.setattr(diagnostics, "is_installed", lambda name: name != "triton")
    assert advice in " ".join(diagnostics._advice(gpu))
