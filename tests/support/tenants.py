"""Fleets with tenants."""

from tests.support.basics import until


def key(name):
    return {"authorization": f"Bearer key-of-{name}"}


async def add_tenants(fleet, **tenants):
    await fleet.apply({"tenants": {n: {"keys": [f"key-of-{n}"], **t} for n, t in tenants.items()}})


async def with_tenants(fleet, flags="", up=(1, 1), replicas=2, engines=None, **tenants):
    await fleet.up(*up, replicas=replicas, flags=f"--require-key {flags}", **engines or {})
    await add_tenants(fleet, **tenants)


async def usage_of(fleet, name, requests, at=0):
    async def is_counted():
        usage = (await fleet.get("/usage", at)).json().get("tenants", {}).get(name, {})
        return usage.get("requests") == requests and usage

    return await until(is_counted)


def tokens_in(usage):
    return usage["prompt_tokens"], usage["completion_tokens"]
