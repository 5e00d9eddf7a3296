from shardwell_server.cli.main import main

main()
