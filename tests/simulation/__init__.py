"""Real shards and clients over a fake disk, network and clock. One seed gives one history."""
