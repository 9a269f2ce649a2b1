"""Replicas in this process, against a real API server with the shipped RBAC."""

import contextlib
import shutil

import msgspec
from playwright.async_api import expect

from proxy.fleet.kubernetes import api as api_module
from tests.support.basics import until
from tests.support.browser import chromium
from tests.support.cluster import PD_PROXY
from tests.support.kubernetes import Wire, write_kubeconfig
from tests.support.metrics import scrape
from tests.support.requests import assert_right, chat


async def discover(fleet, kubeconfig, flags="--discovery-interval 1h"):
    """With that interval, only the watch can bring a change."""
    replica = await fleet.replica(f"--kubeconfig {kubeconfig} {flags}")
    fleet.redis.end_recovery()
    return replica


async def becomes(fleet, engine, state):
    await until(lambda: fleet.redis.state(engine.address) == state)


async def health_says(fleet, text, at=0):
    last = None

    async def says_it():
        nonlocal last
        last = (await fleet.get("/health", at)).text
        return last == text

    with contextlib.suppress(AssertionError):
        await until(says_it)
    assert last == text


async def answered_by(fleet, at=0):
    response = await fleet.ask(body := chat(), at)
    assert_right(response, body)
    return response.headers["x-decode-backend"]


async def test_selected_pods_serve_as_soon_as_the_replica_is_ready(fleet, pods):
    prefiller, decoder, mixed, other = [await fleet.engine() for _ in range(4)]
    await pods.run("p", "prefill", prefiller, labels={"openfuyao.com/pdGroupID": "g1"})
    await pods.run("d", "decode", decoder)
    await pods.run("m", "mixed", mixed)
    await pods.run("web", "web", other)
    replica = await discover(fleet, pods.kubeconfig)

    found = replica.scheduler.view.backends.values()
    assert {b.address: (b.pod, b.role, b.group, b.state) for b in found} == {
        prefiller.address: ("p", "prefill", "g1", "serving"),
        decoder.address: ("d", "decode", "", "serving"),
        mixed.address: ("m", "mixed", "", "serving"),
    }
    assert (await fleet.get("/health")).status_code == 200
    assert await answered_by(fleet) in (decoder.address, mixed.address)
    assert not other.seen


async def test_the_metrics_and_the_page_name_pods(fleet, pods):
    labels = {"openfuyao.com/pdGroupID": "g1"}
    await pods.run("d-0", "decode", await fleet.engine(), labels=labels)
    replica = await discover(fleet, pods.kubeconfig, "--discovery-interval 0.2")
    metrics = await scrape(fleet.http, replica.url)
    for name in ("vllm:num_requests_running", "pd_fleet_backend_load"):
        assert metrics.by("pod", name, group_id="g1", role="decode") == {"d-0": 0}

    await pods.set_ready("d-0", False)
    async with chromium() as browser:
        page = await browser.new_page()
        await page.goto(replica.url + "/ui")
        await expect(page.locator(".backend", has_text="d-0")).to_contain_text("Ready=False")
        await pods.allow("list")
        await expect(page.locator("#notices")).to_contain_text("permission to watch", timeout=20000)


async def test_the_flags_name_the_namespace_labels_container_and_port(fleet, pods, monkeypatch):
    engine, wrong = await fleet.engine(), await fleet.engine()
    ports = [
        {"name": "admin", "containerPort": wrong.port},
        {"name": "api", "containerPort": engine.port},
    ]
    containers = [{"name": "sidecar", "ports": ports[:1]}, {"name": "vllm", "ports": ports}]
    await pods.run("a", "llm", engine, labels={"tier": "gpu"}, containers=containers)
    await pods.run("b", "llm", wrong, labels={"tier": "cpu"})
    token = pods.token_file.read_text()
    config = write_kubeconfig(pods.folder / "inline", pods.api.url, pods.api.ca, token=token)
    monkeypatch.setenv("KUBECONFIG", f"{pods.folder}/missing:{config}")
    flags = "--mixed-labels app,tier!=cpu --mixed-container vllm --mixed-port-name api"
    await fleet.replica(f"--namespace {pods.name} {flags}")
    assert fleet.redis.load() == {engine.address: 0}


async def test_in_a_pod_its_own_account_and_namespace_are_used(fleet, pods, monkeypatch):
    shutil.copy(pods.api.ca, pods.folder / "ca.crt")
    (pods.folder / "namespace").write_text(pods.name)
    monkeypatch.setattr(api_module, "SERVICE_ACCOUNT", pods.folder)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(pods.api.port))
    await pods.run("d", "decode", engine := await fleet.engine())
    await fleet.replica("--kubernetes")
    assert await answered_by(fleet) == engine.address


async def test_health_names_each_pod_that_may_not_serve(fleet, pods, caplog):
    steady, engine = await fleet.engine(), await fleet.engine()
    await pods.run("steady", "decode", steady)
    await discover(fleet, pods.kubeconfig)
    ports = [{"containerPort": engine.port}]
    await pods.schedule("d", "decode", engine, containers=[{"name": "vllm", "ports": ports}])
    await health_says(fleet, "1/2 ready\nd: Pending\n")
    await pods.set_ready("d", False)
    await health_says(fleet, "1/2 ready\nd: Ready=False\n")
    assert {await answered_by(fleet) for _ in range(4)} == {steady.address}
    # A line separator in an event must not be taken for its end.
    await pods.patch("d", {"metadata": {"annotations": {"note": "a\x85b\u2028c"}}})
    await pods.set_ready("d", True)
    await health_says(fleet, "")
    await pods.terminate("d")
    await health_says(fleet, "1/2 ready\nd: Terminating\n")
    await pods.patch("d/status", {"status": {"phase": "Failed"}})
    await health_says(fleet, "1/2 ready\nd: Failed\n")
    await until(lambda: fleet.redis.load() == {steady.address: 0})
    await pods.delete("d")
    await health_says(fleet, "")
    warning = (
        f"pod d has no container decode-engine and no port decode-port; using port {engine.port}"
    )
    assert [line for line in caplog.messages if "pod" in line] == [warning]


async def test_an_undrain_waits_for_its_pod_to_be_ready(fleet, cluster, pods):
    await pods.run("d", "decode", engine := await fleet.engine())
    replica = await discover(fleet, pods.kubeconfig)
    await fleet.post("/instances/drain", {"instances": engine.address, "force": True})
    await pods.set_ready("d", False)
    await until(lambda: replica.scheduler.view.backends[engine.address].pod_problem)
    undraining = cluster.spawn([PD_PROXY, "undrain", engine.url, "--wait", "--url", replica.url])
    await until(lambda: "is unready" in undraining.log)
    with contextlib.suppress(AssertionError):  # it must sit out a few rounds of asking
        await undraining.ended(1)
    await pods.set_ready("d", True)
    assert await undraining.ended() == 0
    assert undraining.log.endswith(f"{engine.address} is serving\n")


async def test_a_stream_outlasts_its_pods_readiness_and_its_label(fleet, pods):
    await pods.run("d", "decode", engine := await fleet.engine())
    await discover(fleet, pods.kubeconfig)
    stream, _ = await fleet.hold()
    await pods.set_ready("d", False)
    await becomes(fleet, engine, "unready")
    assert (await fleet.ask(chat())).status_code == 503
    await pods.patch("d", {"metadata": {"labels": {"app": "quarantine"}}})
    await becomes(fleet, engine, "tainted")
    assert engine.running and not stream.done()
    stream.cancel()
    await becomes(fleet, engine, None)


async def test_a_reused_ip_is_probed_afresh_and_is_not_drained(fleet, pods):
    await pods.run("old", "decode", engine := await fleet.engine())
    replica = await discover(fleet, pods.kubeconfig, "--waiting-retry-interval 1h")
    await fleet.post("/instances/drain", {"instances": engine.address, "force": True})
    await becomes(fleet, engine, "drained")
    await pods.terminate("old")
    await engine.kill()
    passive_health = replica.scheduler.passive_health
    passive_health.suspect(engine.address)  # its failed probe puts the next one off by an hour
    await until(lambda: replica.replica._monitor._histories[engine.address].failures)

    engine.settings = type(engine.settings)(model="other", prefill_time=0, token_time=0.001)
    await engine.start()
    await pods.run("new", "decode", engine)
    await health_says(fleet, "1/2 ready\nold: Terminating\n")
    await until(lambda: replica.scheduler.view.backends[engine.address].models == ("other",))
    await until(lambda: not passive_health.avoided)
    await pods.delete("old")
    await health_says(fleet, "")
    assert (await fleet.ask(chat(model="other"))).status_code == 200


async def test_a_410_is_answered_by_a_new_list(fleet, pods, monkeypatch, caplog):
    pods.api.kill()  # a new server has no events from before its start
    await pods.api.start()
    gone = await pods.api.http.get(f"{pods.path}/pods?watch=1&resourceVersion=1&timeoutSeconds=5")
    assert (gone.status_code, gone.json()["object"]["code"]) == (200, 410)
    watch, is_expired = api_module.Api.watch, True

    def watch_from_long_ago(self, version, seconds):
        return watch(self, "1" if is_expired else version, seconds)

    monkeypatch.setattr(api_module.Api, "watch", watch_from_long_ago)
    await pods.run("d", "decode", engine := await fleet.engine())
    await discover(fleet, pods.kubeconfig)
    await pods.delete("d")
    await becomes(fleet, engine, None)
    is_expired = False
    await pods.run("e", "decode", engine)
    await becomes(fleet, engine, "serving")
    assert "keeping the last known" not in caplog.text


async def test_a_silent_watch_is_replaced(fleet, pods):
    await pods.run("d", "decode", engine := await fleet.engine())
    async with Wire(pods.api.port) as wire:
        await discover(fleet, pods.kubeconfig_for(wire.port), "--discovery-interval 1")
        await pods.set_ready("d", False)
        await becomes(fleet, engine, "unready")
        wire.silence()
        await pods.delete("d")
        await becomes(fleet, engine, None)


async def test_a_replica_with_a_stale_watch_undoes_nothing_even_after_a_flush(fleet, pods):
    old, new = await fleet.engine(), await fleet.engine()
    await pods.run("old", "decode", old)
    async with Wire(pods.api.port) as wire:
        stale = await discover(fleet, pods.kubeconfig_for(wire.port))
        wire.silence(new_ones_too=True)
        await discover(fleet, pods.kubeconfig)
        await pods.run("new", "decode", new)
        await pods.set_ready("old", False)
        await health_says(fleet, "1/2 ready\nold: Ready=False\n")
        await until(lambda: stale.scheduler.view.backends[old.address].state == "unready")
        # /health reads Redis, and a flush is healed from the views, which follow a moment later.
        await until(lambda: all(any(r.scheduler.view.serving("decode")) for r in fleet.replicas))

        events = fleet.redis.client.pubsub(ignore_subscribe_messages=True)
        listeners = fleet.redis.client.pubsub_numsub("pd:events")
        events.subscribe("pd:events")
        await until(lambda: fleet.redis.client.pubsub_numsub("pd:events") > listeners)
        fleet.redis.client.flushall()
        await until(lambda: fleet.redis.client.scard("pd:replicas") == 2)
        assert {await answered_by(fleet, at) for at in (0, 1, 0, 1)} == {new.address}

        wire.resume()  # its watch now replays the past
        await pods.delete("old")
        await until(lambda: len(stale.replica._discovery._followers[1]._known) == 1)
        fleet.redis.end_recovery()
        await becomes(fleet, old, None)
    events.get_message()
    seen = [msgspec.json.decode(each["data"]) for each in iter(events.get_message, None)]
    assert {e["state"] for e in seen if e.get("backend") == new.address} == {"serving"}
    assert "serving" not in {e["state"] for e in seen if e.get("backend") == old.address}


async def test_without_redis_a_replica_follows_its_own_watch(fleet, pods):
    old, new, drained = [await fleet.engine() for _ in range(3)]
    await pods.run("old", "decode", old)
    await pods.run("drained", "decode", drained)
    replica = await discover(fleet, pods.kubeconfig)
    await fleet.post("/instances/drain", {"instances": drained.address})
    fleet.redis.kill()
    await until(lambda: not replica.scheduler.view.is_live)
    await pods.set_ready("drained", False)
    await pods.set_ready("drained", True)
    await pods.run("new", "decode", new)
    await pods.terminate("old")
    await pods.schedule("next", "decode", old)
    lines = sorted([(old.address, "old: Terminating"), (drained.address, "drained: drained")])
    await health_says(fleet, f"1/4 ready\n{lines[0][1]}\n{lines[1][1]}\nnext: Pending\n")
    assert {await answered_by(fleet) for _ in range(4)} == {new.address}

    fleet.redis.start()
    await until(lambda: replica.scheduler.view.is_live)
    states = [fleet.redis.state(each.address) for each in (old, new, drained)]
    assert states == ["unready", "serving", "draining"]


async def test_a_missing_permission_is_named_and_the_fleet_is_kept(fleet, pods, caplog):
    async def is_reported(verb):
        problems = (await fleet.get("/status")).json()["discovery_problems"]
        wanted = f"the permission to {verb} pods in namespace {pods.name} is missing"
        return problems and all(wanted in each and wanted in caplog.text for each in problems)

    await pods.run("d", "decode", engine := await fleet.engine())
    await discover(fleet, pods.kubeconfig, "--discovery-interval 0.2")
    await pods.allow("list")
    await until(lambda: is_reported("watch"))
    await pods.allow("watch")
    await until(lambda: is_reported("list"))
    assert await answered_by(fleet) == engine.address
    assert caplog.text.count("decode pods: the permission to list") == 1

    await fleet.replica(f"--kubeconfig {pods.kubeconfig} --redis-prefix other")
    assert "\ndiscovery: the permission to list pods" in (await fleet.get("/health", 1)).text
    await pods.delete("d")
    await pods.allow("list", "watch")
    await health_says(fleet, "0/0 ready\nno decode backend\n")


async def test_refused_credentials_and_a_bad_selector_are_named(fleet, pods, caplog):
    pods.token_file.write_text("expired")
    await pods.run("d", "decode", engine := await fleet.engine())
    await discover(fleet, pods.kubeconfig, "--discovery-interval 0.2 --mixed-labels a=b=c")
    assert "refuses the credentials" in (await fleet.get("/health")).text
    await pods.issue_token()
    await becomes(fleet, engine, "serving")
    await until(lambda: "mixed pods: the API server answers a list with 400" in caplog.text)


async def test_discovery_works_with_no_redis_installed(fleet, cluster, pods):
    async def health_is(text):
        return (await cluster.http.get(replica.url + "/health")).text == text

    await pods.run("d", "decode", await fleet.engine())
    replica = await cluster.replica("--kubeconfig", str(pods.kubeconfig), env={"PATH": ""})
    await until(lambda: health_is(""))
    await pods.set_ready("d", False)
    await until(lambda: health_is("0/1 ready\nd: Ready=False\n"))
    await pods.delete("d")
    await until(lambda: health_is("0/0 ready\nno decode backend\n"))
    assert "installing Redis is much faster" in replica.log and "degraded" not in replica.log
