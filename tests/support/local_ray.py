"""A real Ray of two nodes, which neither listens nor calls beyond loopback."""

import contextlib
import tempfile

import pytest


@contextlib.contextmanager
def local_ray():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_TMPDIR", folder)  # short, since it holds Unix sockets
        # On any system, this is what keeps Ray on loopback.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # Ray replaces a worker that dies or hangs while starting only after this time. Its own
        # 60 s is as long as the tests wait.
        patch.setenv("RAY_worker_register_timeout_seconds", "20")
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and usage stats off, its process asks clouds' metadata services.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        small = {"num_cpus": 0, "object_store_memory": 80 * 1024**2, "include_dashboard": False}
        cluster = Cluster()
        try:
            nodes = [cluster.add_node(**small).node_id for _ in range(2)]
            ray.init(cluster.address)
            yield nodes
        finally:
            ray.shutdown()
            cluster.shutdown()
