"""A real Ray cluster on the loopback address: a head without cores, and two one-core nodes."""

import contextlib
import os
import tempfile
from unittest import mock

import psutil
from ray.cluster_utils import Cluster

from relume.jobs.cluster import connection

NODE = {"object_store_memory": 80 << 20, "resources": {"TPU": 0}, "num_gpus": 0}
# A dead node is noticed in seconds, and workers do not yield to other tests.
SYSTEM = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "worker_niceness": 0}
# Ray gives a node 30 seconds to start, and has no setting for more.
TOO_SLOW, TRIES = "timed out during startup", 3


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
        connection.private(),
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
