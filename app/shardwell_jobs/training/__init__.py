"""Training and scoring of the click model behind `shardwell train` and `shardwell predict`."""
