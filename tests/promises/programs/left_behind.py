"""Connects, waits for a line, and prints what each call then raises and a new client's digest."""

import json
import sys

import numpy as np

import shardwell as sw

errors = {}
with sw.connect_sync(sys.argv[1]) as ps:
    table = ps.table("plain")
    print("connected", flush=True)
    input()
    for name, call in {
        "pull": lambda: table.pull(range(6)),
        "push": lambda: table.push([2, 3], np.ones((2, 5))),
        "delete": lambda: table.delete([2, 3]),
        "scan": lambda: list(table.scan()),
        "digest": table.digest,
    }.items():
        try:
            call()
        except sw.ShardwellError as error:
            errors[name] = str(error)
with sw.connect_sync(sys.argv[1]) as ps:
    print(json.dumps([errors, ps.table("plain").digest()]))
