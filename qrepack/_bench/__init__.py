"""The timing harness: of `qrepack bench`, and of the scenarios in the repository's `benchmarks` folder."""
