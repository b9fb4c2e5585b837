"""The timing harness, which `qrepack bench` and the scenarios in the repository's `benchmarks` folder share."""
