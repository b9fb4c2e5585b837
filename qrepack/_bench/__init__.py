"""`qrepack bench`: quanto and qrepack beside the floor, on one checkpoint."""
