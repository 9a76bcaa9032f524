"""The native engine when it is interrupted, is short of memory, or has only some of the cores."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import FIXTURES, small_model

import relume
from relume.backends.cpu import _kernels
from relume.geometry import Size
from relume.models.renderer.layout import Layout, Level
from relume.models.renderer.model import stand_in
from relume.models.renderer.plan import make_plan
from relume.system import usable_cores

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer signals here")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_block_half_way_and_the_engine_goes_on(threads):
    model, net_input = stand_in(Layout((Level(32, 1),), Level(32, 1))), np.ones((8, 8, 16), "f4")
    engine = relume.create_engine(model, backend="native", precision="float", threads=threads)
    want, plan = engine.run(net_input), make_plan(model.layout, Size(512, 512))
    buffers = engine.make_buffers(plan)  # 65,536 tokens attend to each other: seconds of work
    buffers.levels[1][:] = 1
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            engine.run_block(plan.blocks[1], buffers, None, None, None)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert (buffers.levels[1] == 1).all()  # a block writes its result last
    assert np.array_equal(engine.run(net_input), want)


SHORT_OF_MEMORY = """
import resource, sys, numpy as np, psutil, relume
from relume.models.renderer.layout import Layout, Level
from relume.models.renderer.model import stand_in

def attempt(megabytes, work):
    room = psutil.Process().memory_info().vms + megabytes * 10**6
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
    try:
        work()
    except relume.RelumeError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)

def native(model, **options):
    return relume.create_engine(model, backend="native", **{"threads": 1} | options)

wide = stand_in(Layout((Level(32, 1),), Level(1024, 2)))
engine, net_input = native(wide), np.zeros((256, 256, 16), "f4")
want = engine.run(net_input[:8, :8])
attempt(5, lambda: native(wide, precision="float"))
attempt(50, lambda: native(sys.argv[1], threads=1000))
attempt(5, lambda: engine.run(np.broadcast_to(0.0, (2048, 2048, 16))))
attempt(5, lambda: engine.run(net_input))  # the levels, in NumPy
attempt(150, lambda: engine.run(net_input))  # the global stage's tiles, in C++
assert np.array_equal(engine.run(net_input[:8, :8]), want)
"""


@on_linux
def test_failed_allocations_are_errors_and_the_engine_goes_on():
    command = [sys.executable, "-c", SHORT_OF_MEMORY, FIXTURES / "model-v1.safetensors"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    causes = ["for the weights", "1000 threads", "2048x2048 input", *["256x256 input"] * 2]
    assert all(cause in line for cause, line in zip(causes, run.stdout.splitlines(), strict=True))


def test_the_kernels_refuse_arrays_of_the_wrong_shape():
    engine = relume.create_engine(small_model(), backend="native")
    small, large = (make_plan(engine.layout, Size(side, side)) for side in (8, 32))
    buffers, net_input = engine.make_buffers(large), np.zeros((8, 8, 16), "f4")
    for block, name in ((small.blocks[0], "input"), (small.blocks[-1], "head")):
        with pytest.raises(ValueError, match=f"wrong {name}"):
            engine.run_block(block, buffers, net_input, None, net_input[..., :4].copy())
    image = np.zeros((8, 8, 3), "f4")
    with pytest.raises(ValueError, match="wrong motion"):
        _kernels.reproject(engine.isa, engine.pool, image, image, image.copy())


V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ("0::/", {"sys/fs/cgroup/cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "20 10", "sys/fs/cgroup/a/b/cpu.max": "50 10"}, 2),
        ("0::/", {"sys/fs/cgroup/cpu.max": "1 0"}, 8),
        ("3:cpu,cpuacct:/x", {f"{V1}/cpu.cfs_quota_us": "5", f"{V1}/cpu.cfs_period_us": "10"}, 1),
        ("3:cpu,cpuacct:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "10"}, 8),
    ],
)
def test_affinity_and_container_limits(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in ({"proc/self/cgroup": groups} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
