"""Where checkpoints live: a folder or an S3 bucket."""
