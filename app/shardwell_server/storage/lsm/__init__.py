"""A log-structured merge (LSM) tree, for tables whose rows do not fit in memory.

Every segment of a spilled table is one `LsmStore`. From the newest data to the oldest, it has:

- A hash table of rows in memory, which is both the memtable and the row cache (`cache`). Writes
  change rows only there, and a delete leaves a tombstone. CLOCK eviction drops the rows that are
  used least, and first flushes the dirty ones.
- Sorted runs on disk (`runs`), each an immutable file of checksummed blocks (`blocks`). A run's
  Bloom filter (`bloom`) and block index stay in memory, so a point lookup usually reads one block,
  and a lookup of an absent key usually reads none.

Runs are sorted by a salted hash of the key, not by the key. The top 40 bits of this sort key are
the key's position, the unit in which scans and resizes also address a table. The positions are
partitioned into slices, each with its own stack of runs. Size-tiered compaction (`compaction`)
merges the runs of one slice at a time, which bounds the temporary disk space that it needs.

In this package, a "store" is one such tree, not the checkpoint store. A "record" is a row or a
tombstone on disk, not an entry of the write-ahead log.

A version (`version`) is an immutable list of every slice's runs. Flushes and compactions install
a new version. A reader pins a version by holding a reference to it, and then needs no lock: a file
is deleted only when no version and no snapshot refers to it (`folder`).

The tree has no write-ahead log or manifest file of its own. The shard's snapshot lists the runs
and copies the dirty rows (`snapshot`, `record`), and the shard's log replays the later writes.

This package starts no background work: `shard.maintenance` schedules eviction and compaction. The
file format is described in `runs` and `blocks`.
"""
