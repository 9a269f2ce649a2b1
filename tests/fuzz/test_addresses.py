"""Addresses, against httpx's reading of the URL that they become."""

import httpx
from hypothesis import given
from hypothesis import strategies as st

from proxy.core.address import join_host_port, parse_address
from tests.support.fuzz import fuzzed, made_of

HOSTS = made_of(
    *"aA10.-_[]:%é\uff11K ", "::1", "[::1]", "[fe80::1%eth0]", "[v1.a]", "localhost", "xn--", most=4
)
ADDRESSES = st.tuples(
    st.sampled_from(["", "http://", "HTTPS://", "//"]),
    HOSTS,
    st.sampled_from([":80", ":443", ":8100", ":08", "", ":", ":+1", ":٨"]),
    made_of(*"/?#\\", "/v1", most=1),
).map("".join)


@fuzzed
@given(st.lists(ADDRESSES | st.text(), min_size=10))
def test_an_address_is_refused_or_can_be_called_and_typed_again(texts):
    for text in texts:
        try:
            address = parse_address(text)
        except ValueError:
            continue
        url = httpx.URL(address.url)
        host = url.raw_host.decode("ascii")
        host.encode("idna")  # as the resolver does
        port = url.port or {"http": 80, "https": 443}[url.scheme]
        assert address.name == join_host_port("127.0.0.1" if host == "localhost" else host, port)
        assert parse_address(address.url) == address
        assert parse_address(address.name).name == address.name
        # Nothing that was typed around the host is dropped.
        assert ("[" in text) == address.name.startswith("[") == ("//[" in "//" + text.strip())
