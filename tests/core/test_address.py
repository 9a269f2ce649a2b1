import pytest

from proxy.core.address import parse_address


@pytest.mark.parametrize(
    ("text", "name", "url"),
    [
        ("gpu-1:8100", "gpu-1:8100", "http://gpu-1:8100"),
        (" HTTP://GPU-1:8100/ ", "gpu-1:8100", "http://gpu-1:8100"),
        ("http://gpu_1:8100/v1/", "gpu_1:8100", "http://gpu_1:8100"),
        ("gpu-1:8100/v1", "gpu-1:8100", "http://gpu-1:8100"),
        ("localhost:81", "127.0.0.1:81", "http://127.0.0.1:81"),
        ("https://localhost:81", "127.0.0.1:81", "https://localhost:81"),
        ("https://llm.example.com", "llm.example.com:443", "https://llm.example.com:443"),
        ("[0:0::1]:81", "[::1]:81", "http://[::1]:81"),
        ("[fe80::1%eth0]:81", "[fe80::1%eth0]:81", "http://[fe80::1%eth0]:81"),
        ("gpu.example.:81", "gpu.example.:81", "http://gpu.example.:81"),
    ],
)
def test_each_spelling_gives_one_name(text, name, url):
    assert parse_address(text) == (name, url)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu-1", "needs a port"),
        ("gpu-1:0", "needs a port"),
        ("gpu-1:70000", "needs a port"),
        ("gpu-1:http", "needs a port"),
        (":8100", "host"),
        ("a b:1", "host"),
        ("a\nb:1", "control character"),
        ("10.0.0.256:1", "10.0.0.256"),
        ("::1:8100", r"\[host\]:port"),
        ("a[::1]:80", "brackets"),
        ("[::1]8100:80", "brackets"),
        ("[v1.a]:80", "brackets"),
        ("[fe80::1%a b]:80", "brackets"),
        ("gpu..example:80", "host"),
        ("a" * 64 + ":80", "host"),
        ("xn--a:80", "Codepoint"),
        ("grpc://a:1", "scheme"),
        ("http://a:1/v1/chat", "may follow the port"),
        ("http://a:1?x=1", "may follow the port"),
    ],
)
def test_a_bad_address_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_address(text)


def test_credentials_are_refused_without_being_repeated():
    with pytest.raises(ValueError, match="credentials") as caught:
        parse_address("http://me:hunter2@a:1")
    assert "hunter2" not in str(caught.value)
