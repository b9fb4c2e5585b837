"""Reports on a checkpoint: `qrepack inspect` and `qrepack verify`."""
