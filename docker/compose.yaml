# Build the image, then: docker compose -f docker/compose.yaml run --rm trainer
# No port is published, so the shards run without tokens. Set SHARDWELL_TOKENS before you publish one.
name: shardwell

x-container: &container
  image: shardwell:0.3.0
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shard: &shard
  <<: *container
  environment:
    SHARDWELL_SHARDS: "2"
    SHARDWELL_PEERS: http://shard-{shard}:8470
    SHARDWELL_CHECKPOINTS: /checkpoints
    SHARDWELL_NO_AUTH: "true"
  mem_limit: 2g
  stop_grace_period: 10m
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as r; r.urlopen("http://127.0.0.1:8470/readyz")
    interval: 5s

services:
  shard-0:
    <<: *shard
    command: [serve, --shard=0]
    volumes: ["data-0:/data", "checkpoints:/checkpoints"]
  shard-1:
    <<: *shard
    command: [serve, --shard=1]
    volumes: ["data-1:/data", "checkpoints:/checkpoints"]
  trainer:
    <<: *container
    command: [train, "--url=http://shard-0:8470"]
    depends_on:
      shard-0: {condition: service_healthy}
      shard-1: {condition: service_healthy}

volumes:
  checkpoints:
  data-0:
  data-1:
