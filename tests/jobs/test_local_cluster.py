"""`--cluster local`: real child processes, and no Ray."""

import json
import operator
import os
import subprocess
import sys

import psutil
import pytest
from long_jobs import contents, interrupted, render, shots, write_input

import relume
from relume.jobs import executors, segments
from relume.jobs.executors import WorkerSlot, local

# It has no guard on `__main__`, and any socket or import of Ray, in any process, is a failure.
SCRIPT = "import sys; from relume.cli import main; sys.exit(main())"
WATCH = """
import os, sys
sys.modules["ray"] = None
open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.pid"), "w").close()
sys.addaudithook(lambda event, _: event.startswith("socket.") and os._exit(99))
"""


def two_workers(folder):
    slots = [WorkerSlot(1, 0, 1, "cpu")] * 2
    make = operator.attrgetter("threads")
    return executors.open_cluster("local", make, lambda *_: slots, reads=[], writes=folder)


def test_calls_come_back_and_so_do_faults(tmp_path):
    before = psutil.Process().children()
    with two_workers(tmp_path) as pool:
        assert sorted(pool.map(operator.add, zip(range(5)))) == [1, 2, 3, 4, 5]
        assert list(pool.map(print, [("on stdout",)])) == [None]
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            list(pool.map(operator.truediv, [(0,)]))
    assert psutil.Process().children() == before and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_call_that_kills_three_workers_ends_the_job(tmp_path):
    with two_workers(tmp_path) as pool, pytest.raises(relume.RelumeError, match="3 workers died"):
        list(pool.map(os._exit, [()]))


@pytest.mark.slow
def test_it_goes_on_from_one_machine_without_ray_or_a_socket(tmp_path):
    source, name = write_input("sequence", tmp_path, shots(12))
    interrupted(source, tmp_path / "out" / name, 10, model="default")
    watch = tmp_path / "watch"
    watch.mkdir()
    (watch / "sitecustomize.py").write_text(WATCH)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", "render", source]
    command += ["-o", tmp_path / "out" / name, "--cluster", "local", "--resume", "--json"]
    path = os.pathsep.join([str(watch), *sys.path])
    run = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": path})
    assert run.returncode == 0 and json.loads(run.stdout)["frames"] == 12, run.stderr
    processes = [int(path.stem) for path in watch.glob("*.pid")]
    assert len(processes) == 2 and not any(map(psutil.pid_exists, processes))
    render(source, tmp_path / "alone" / name, model="default")
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


@pytest.mark.slow
def test_a_lost_worker_is_replaced(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(segments, "MAX_SEGMENT_FRAMES", 2)
    source, _ = write_input("folder", tmp_path, shots(8))
    others = psutil.Process().children()

    def progress(done, _):
        if done == 2:
            (worker,) = (child for child in psutil.Process().children() if child not in others)
            worker.kill()

    render(source, tmp_path / "spread", cluster="local", device="cpu", progress=progress)
    render(source, tmp_path / "alone")
    assert "was lost" in caplog.text
    assert contents(tmp_path / "spread") == contents(tmp_path / "alone")


@pytest.mark.slow
def test_workers_end_with_a_job_that_is_killed(tmp_path):
    script = """
import operator, pathlib, time
from relume.jobs import executors
slots = lambda *_: [executors.WorkerSlot(1, 0, 600, "cpu")]
make = operator.attrgetter("threads")
with executors.open_cluster("local", make, slots, reads=[], writes=pathlib.Path()) as pool:
    print("started", flush=True)
    list(pool.map(time.sleep, [()]))
"""
    with psutil.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        workers = job.children()
        job.kill()
    assert workers and not psutil.wait_procs(workers, 60)[1]


@pytest.mark.parametrize(
    ("given", "name", "own"),
    [
        ({}, "CUDA_VISIBLE_DEVICES", "1"),
        ({"CUDA_VISIBLE_DEVICES": "4,7"}, "CUDA_VISIBLE_DEVICES", "7"),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, "HIP_VISIBLE_DEVICES", "3"),
    ],
)
def test_each_worker_sees_its_own_gpu(monkeypatch, given, name, own):
    monkeypatch.setattr(os, "environ", given)
    assert local.worker_environment(1, WorkerSlot(4, 1, 4, "auto"))[name] == own
