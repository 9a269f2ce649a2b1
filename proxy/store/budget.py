"""What work costs Redis, roughly, in microseconds. Lua reads these as the module `budget`.

A script stops a long job once it has spent SCRIPT, so that none holds other replicas up.
"""

SCRIPT = 12_000

SAVE = 200  # of a backend's record
MODEL = 6  # more, for each of its models
LEASE = 40  # or a waiter, entered or dropped
ATTEMPT = 100  # to place a request
CANDIDATE = 10  # more, for each backend that it looks at
POOL = 10  # that is refreshed
MEMBER = 1  # more, for each of its members

RECORDS = 100  # that one script returns
