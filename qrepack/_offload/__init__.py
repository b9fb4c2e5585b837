"""`offload`: weights that live on the host, and visit the device a block at a time."""
