import re

import pytest

from proxy.config.settings import misspelt_variables, read_settings
from proxy.core.errors import UsageError
from tests.support.basics import ROOT


def roles(line="", **environ):
    backends = read_settings(line.split(), environ).declared_backends()
    return [(backend.role, backend.address) for backend in backends]


def test_lists_may_be_repeated_spaced_or_comma_separated():
    wanted = [("decode", "a:1"), ("decode", "b:2")]
    assert roles("--decode a:1 --decode b:2") == wanted
    assert roles("--decode a:1 b:2") == wanted
    assert roles("--decode=a:1,b:2,http://a:1/v1,") == wanted
    assert roles(PD_PROXY_DECODE="a:1, b:2\r") == wanted


def test_parallel_lists_fill_in_the_missing_half():
    assert roles("--prefiller-ports 1 2 --decoder-hosts ::1") == [
        ("prefill", "127.0.0.1:1"),
        ("prefill", "127.0.0.1:2"),
        ("decode", "[::1]:8002"),
    ]
    assert roles("--prefiller-host a") == [("prefill", "a:8001")]


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset():
    environ = {"PD_PROXY_PORT": "1", "PD_PROXY_WORKERS": "2", "PD_PROXY_HOST": ""}
    settings = read_settings(["--port", "3"], environ | {"PD_PROXY_ADMIN_OPEN": "Yes"})
    assert (settings.port, settings.workers, settings.host) == (3, 2, "127.0.0.1")
    assert settings.admin_open


def test_a_misspelt_variable_is_noticed():
    names = ("APIKEY", "API_KEY", "admin_key", "URL", "SIM_PORT", "SERVICE_HOST")
    assert misspelt_variables({f"PD_PROXY_{name}": "x" for name in names}) == {
        "PD_PROXY_APIKEY": "PD_PROXY_API_KEY",
        "PD_PROXY_admin_key": "PD_PROXY_ADMIN_KEY",
    }


def test_times_and_sizes_take_units():
    line = "--stall-timeout 2m --replica-ttl 1500ms --retry-delay 1e-3 --max-body-size 2MiB"
    settings = read_settings(line.split(), {})
    fleet = settings.fleet
    assert (fleet.stall_timeout, settings.replica_ttl, fleet.retry_delay) == (120, 1.5, 0.001)
    assert settings.max_body_size == 2 * 1024**2


def test_values_may_be_spelt_as_other_programs_do():
    line = "--policy round_robin --log-level warn --max-body-size 64Mi"
    settings = read_settings([*line.split(), "--allowed-origins", "HTTPS://A.example:443/"], {})
    assert (settings.fleet.policy, settings.log_level) == ("round-robin", "WARNING")
    assert (settings.max_body_size, settings.allowed_origins) == (2**26, ("https://a.example",))


@pytest.mark.parametrize("variable", ["PD_PROXY_API_KEY", "PD_PROXY_ADMIN_KEY", "OPENAI_API_KEY"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (" ", "blank"),
        ("Bearer hunter2", "scheme"),
        ("Bearer: hunter2", "scheme"),
        ("ApiKey hunter2", "scheme"),
        ("Secret: hunter2", "header"),
        ("$api_hunter2", "variable"),
        ("hunter2# prod key", "comment"),
        ("hunter2 # prod key", "comment"),
        ('"hunter2"', "quotes"),
        ('["hunter2","other"]', "brackets"),
        ("<hunter2>", "brackets"),
        ("${hunter2}", "variable"),
        ("- hunter2", "punctuation"),
    ],
)
def test_what_is_plainly_no_key_is_refused(variable, value, cause):
    with pytest.raises(UsageError, match=f"{variable}.*{cause}") as caught:
        read_settings([], {variable: value})
    assert "hunter2" not in str(caught.value)


def test_keys_keep_their_punctuation():
    keys = ("sk-a_b.c", "dG9rZW4+/==", "p#ss$word", "token123")
    assert read_settings([], {"PD_PROXY_API_KEY": ", ".join(keys) + "\r"}).api_key == keys


def test_the_backend_key_defaults_to_openais_variable():
    assert read_settings([], {"OPENAI_API_KEY": "a"}).backend_api_key == "a"
    assert read_settings(["--backend-api-key", "b"], {"OPENAI_API_KEY": "a"}).backend_api_key == "b"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--port", "0"], "--port: '0' is not a whole number from 1 to 65535"),
        (["--prefil", "a:1"], "unknown flag --prefil; try --prefill"),
        (["--stall-timeout", "nan"], "--stall-timeout: 'nan' is not a time"),
        (["--policy", "random"], "'random' is not one of cache-aware"),
        (["--decode", "a:1", "--weight", "a:1=0"], "'0' is not from 0.001 to 1000"),
        (["--decode", "a:1", "--group", "b:1=x"], "names b:1, which has no role"),
        (["--group", "x"], "'x' is not HOST:PORT=VALUE"),
        (["--decoder-hosts", "a", "b", "--decoder-ports", "1"], "has 2 entries but"),
        (["--prefill", "localhost:1", "--decode", "127.0.0.1:1"], "both prefill and decode"),
        (["--api-key", ""], "--api-key: a key is one or more"),
        (["--api-key", "k", "serve"], "argument 3 belongs to no flag"),
        (["--bootstrap-port", "a:1=x"], "--bootstrap-port: 'x' is not a whole number"),
        (["--admin-key", ""], "--admin-key: a key is one or more"),
        (["--allowed-origins", "a.example"], "neither * nor an origin"),
        (["--redis-prefix", "a b"], "--redis-prefix"),
    ],
)
def test_a_mistake_is_named(argv, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        read_settings(argv, {})


@pytest.mark.parametrize(
    "line",
    ["--api-kye hunter2", "--api-kye=hunter2", "--admin-key a hunter2", "--admin-key hunter2é"],
)
def test_a_mistake_does_not_repeat_a_key(line):
    with pytest.raises(UsageError) as caught:
        read_settings(line.split(), {})
    assert "hunter2" not in str(caught.value)


def test_the_configuration_page_lists_exactly_the_flags_of_the_help(capsys):
    with pytest.raises(SystemExit):
        read_settings(["--help"], {})
    in_help = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    page = (ROOT / "docs" / "configuration.md").read_text()
    first_cells = [line.split("|")[1] for line in page.splitlines() if line.startswith("| `--")]
    assert set(re.findall(r"--[a-z-]+", " ".join(first_cells))) == in_help
