"""A real Ray cluster on the loopback address: a head without cores, and two one-core nodes."""

import contextlib
import os
import tempfile
from unittest import mock

import psutil
from ray.cluster_utils import Cluster

# Without a stated number of TPUs, Ray could ask a metadata service for it.
NODE = {"object_store_memory": 80 << 20, "resources": {"TPU": 0}, "num_gpus": 0}
# A dead node is noticed in seconds, and workers do not yield to other tests.
SYSTEM = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "worker_niceness": 0}
# Ray gives a node 30 seconds to start, and has no setting for more.
TOO_SLOW, TRIES = "timed out during startup", 3


@contextlib.contextmanager
def _on_loopback():
    """Ray nodes that start within this use the loopback address, and ask nothing of other hosts.

    Ray would otherwise find its own address by a route to a public name server. And with the
    dashboard and usage statistics off, it still starts a process that asks three clouds' metadata
    services where it runs, for which it has no setting. If Ray renames either name, `patch` fails
    before any node starts.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _started(tries):
    cluster = Cluster(enable_token_auth=False)
    try:
        head = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
        cluster.add_node(num_cpus=0, _system_config=SYSTEM, **head, **NODE)
        for _ in range(2):
            cluster.add_node(num_cpus=1, **NODE)
    except Exception as error:
        cluster.shutdown()
        if tries == 1 or TOO_SLOW not in str(error):
            raise
        return _started(tries - 1)
    return cluster


@contextlib.contextmanager
def two_nodes():
    root = "/tmp" if os.name == "posix" else None  # short, since sockets go there
    with (
        _on_loopback(),
        tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder),
    ):
        cluster = _started(TRIES)
        try:
            yield cluster
        finally:
            cluster.shutdown()


def kill_a_node(cluster):
    """With its workers, which would outlive it for long enough to finish a small job."""
    node = next(iter(cluster.worker_nodes))
    processes = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
