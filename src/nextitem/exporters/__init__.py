"""Writers of the files that `nextitem export` produces."""
