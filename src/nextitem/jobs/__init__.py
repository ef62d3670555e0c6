"""The work behind the commands that join the store, files and training."""
