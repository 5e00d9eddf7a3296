"""The jobs behind `shardwell train`, `predict`, `slots` and `bench`.

They are client programs, and import nothing from the server. Nothing here is public Python API.
"""
