"""What is made of a pod and of the flags. Nothing here opens a connection."""

import dataclasses
import subprocess
import sys

import msgspec
import pytest

from proxy.config.flags import flag_name
from proxy.config.settings import Settings, read_settings
from proxy.core.errors import CommandError, UsageError
from proxy.fleet.kubernetes import api
from proxy.fleet.kubernetes.discovery import check_discovery
from proxy.fleet.kubernetes.selection import PodObject, selections_of
from tests.support.basics import free_port
from tests.support.kubernetes import write_kubeconfig

PREFILL, DECODE, MIXED = selections_of(Settings(), "default")
READY = [{"type": "PodScheduled", "status": "True"}, {"type": "Ready", "status": "True"}]


def container(name, **ports):
    listed = [{"name": key.replace("_", "-"), "containerPort": n} for key, n in ports.items()]
    return {"name": name, "ports": listed}


def pod(containers=None, **status):
    fields = {
        "metadata": {"resourceVersion": "1"},
        "spec": {"containers": containers or [{"name": "c"}]},
        "status": {"phase": "Running", "podIP": "10.0.0.1", "conditions": READY} | status,
    }
    return msgspec.convert(fields, PodObject)


@pytest.mark.parametrize(
    ("containers", "port", "missing"),
    [
        ([container("a", x=1), container("decode-engine", x=2, decode_port=3)], 3, []),
        ([container("a", x=1), container("decode-engine", x=2, y=3)], 2, ["port decode-port"]),
        ([container("a", x=1, decode_port=2), container("b", x=3)], 2, ["container decode-engine"]),
        ([container("a", x=1), container("decode-engine")], 8200, ["port decode-port"]),
    ],
)
def test_a_port_is_found_by_names_and_failing_those_by_position(containers, port, missing):
    assert DECODE.port_of(pod(containers)) == (port, missing)


def test_with_no_port_at_all_the_role_decides():
    assert [each.port_of(pod())[0] for each in (PREFILL, DECODE, MIXED)] == [8100, 8200, 8000]


@pytest.mark.parametrize(
    ("status", "address", "problem"),
    [
        ({}, "10.0.0.1:8200", ""),
        ({"podIP": "FD00:0::1"}, "[fd00::1]:8200", ""),
        ({"podIP": ""}, "", "no IP"),
        ({"conditions": []}, "10.0.0.1:8200", "Ready=Unknown"),
        ({"phase": "Pending"}, "10.0.0.1:8200", "Pending"),
        ({"phase": "Succeeded"}, "", "Succeeded"),
    ],
)
def test_only_a_running_and_ready_pod_has_no_problem(status, address, problem):
    read = DECODE.read(pod(**status))
    assert (read.address, read.problem) == (address, problem)


def test_each_of_its_flags_turns_discovery_on_and_takes_effect():
    assert not read_settings([], {}).discovers_pods
    assert read_settings(["--kubernetes"], {}).discovers_pods
    assert read_settings([], {"PD_PROXY_NAMESPACE": "a"}).discovers_pods
    assert read_settings(["--discovery-interval", "10"], {}).discovers_pods
    endings = ("_labels", "_container", "_port_name")
    names = [each.name for each in dataclasses.fields(Settings) if each.name.endswith(endings)]
    assert len(names) == 9
    for name in names:
        settings = read_settings([flag_name(name), "given"], {})
        (changed,) = [each for each in selections_of(settings, "a") if "given" in each.name]
        assert settings.discovers_pods and name.startswith(changed.role)
        assert getattr(changed, name.partition("_")[2]) == "given"


def test_a_selector_keeps_its_spaces_and_commas():
    selector = "example.com/role in (a, b),!canary"
    assert read_settings(["--decoder-labels", selector], {}).decoder_labels == selector


@pytest.mark.parametrize(
    "argv",
    [["--decoder-labels", ""], ["--mixed-labels", "a=b\nc"], ["--namespace", "a/../b"]],
)
def test_a_bad_flag_is_named(argv):
    with pytest.raises(UsageError, match=f"{argv[0]}: .* is not a"):
        read_settings(argv, {})


def test_the_namespace_is_the_flags_then_the_contexts_then_default(tmp_path):
    def namespace(of_context, *flags):
        (tmp_path / ".kube").mkdir(exist_ok=True)
        write_kubeconfig(tmp_path / ".kube/config", "https://127.0.0.1", "", of_context, token="t")
        return check_discovery(read_settings(["--kubernetes", *flags], {}))[0].namespace

    assert namespace("own", "--namespace", "given") == "given"
    assert (namespace("own"), namespace(None)) == ("own", "default")


def test_a_missing_or_broken_configuration_stops_the_command(tmp_path, monkeypatch):
    with pytest.raises(CommandError, match=r"\.kube/config not found; see --kubeconfig"):
        check_discovery(Settings(kubernetes=True))
    (broken := tmp_path / "broken").write_text("users: [{token: hunter2")
    with pytest.raises(CommandError, match=r"broken is not a valid kubeconfig$"):
        check_discovery(Settings(kubeconfig=str(broken)))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(api, "SERVICE_ACCOUNT", tmp_path)
    with pytest.raises(CommandError, match="set automountServiceAccountToken"):
        check_discovery(Settings(kubernetes=True))


def test_without_the_extra_one_line_names_the_install_command():
    hidden = "import sys; sys.modules.update(lightkube=None, httpx2=None, yaml=None)"
    command = [sys.executable, "-c", f"{hidden}; from proxy.cli import main; main()"]
    flags = ["--kubernetes", "--workers", "2", "--port", str(free_port())]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=60)
    wanted = "pd-proxy: pod discovery needs an extra: pip install 'pd-proxy[kubernetes]'\n"
    assert (done.returncode, done.stderr) == (1, wanted)
