"""Fleets on the connectors besides NIXL."""


async def up(fleet, connector, p=1, d=1, mixed=0, flags="", **settings):
    for _ in range(p):
        fleet.prefillers.append(await fleet.engine(connector=connector, role="prefill", **settings))
    ports = " ".join(f"{each.address}={each.port}" for each in fleet.prefillers)
    flags = f"--connector {connector} --bootstrap-port {ports} {flags}"
    fleet.mixed += [await fleet.engine(connector=connector, role="mixed") for _ in range(mixed)]
    await fleet.up(0, d, flags=flags, connector=connector)
