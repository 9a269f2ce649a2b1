import contextlib

import pytest

from tests.support.kubernetes import ApiServer, Namespace


@pytest.fixture(autouse=True)
def _no_cluster_from_outside(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="module")
async def _api_server(tmp_path_factory):
    async with contextlib.aclosing(ApiServer(tmp_path_factory.mktemp("kubernetes"))) as server:
        yield server


@pytest.fixture
async def api(_api_server):
    await _api_server.start()  # again, if a test has left it down
    return _api_server


@pytest.fixture
async def pods(api, tmp_path):
    return await Namespace(api, tmp_path).create()
