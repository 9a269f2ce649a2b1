"""A Kubernetes pod as the fleet knows it."""

import enum

import msgspec

from proxy.core.backend import Role


class Standing(enum.IntEnum):
    """Of two pods that show one address, the higher has it; and of equals, the younger."""

    ENDED = 0
    TERMINATING = 1
    UNREADY = 2
    READY = 3


class Pod(msgspec.Struct, frozen=True):
    name: str
    uid: str
    version: str
    created: str
    role: Role
    group: str
    address: str  # empty while it has no IP
    standing: Standing
    problem: str  # why it may not serve; empty if it may
