import pytest

from tests.support.basics import program
from tests.support.redis_server import RedisServer

SERVERS = {
    "redis": ("redis-server", "main"),
    "oldest-redis": ("redis-server", "oldest-redis"),
    "valkey": ("valkey-server", "valkey"),
}


@pytest.fixture(scope="session", params=SERVERS)
def _each_server(request, tmp_path_factory):
    executable = program(*SERVERS[request.param])
    with RedisServer(tmp_path_factory.mktemp("redis"), executable=executable) as server:
        yield server


@pytest.fixture
def any_redis(_each_server):
    """An empty server of each kind that the scripts must run on."""
    _each_server.client.flushall()
    return _each_server
