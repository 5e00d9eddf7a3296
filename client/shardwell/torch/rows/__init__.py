"""Where rows come from and where updates go. Nothing here imports PyTorch."""
