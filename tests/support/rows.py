from shardwell_server.storage.table import no_limit


def rows_for(store, keys):
    """The keys' row numbers in a RowStore, which gets any that it lacks."""
    return store.add(keys, store.reserve(keys, no_limit))
