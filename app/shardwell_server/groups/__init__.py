"""What a shard keeps for groups of trainers: who is there, rounds and mailboxes."""
