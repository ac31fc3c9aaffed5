"""The parts of a run, one measurement each. `--only` picks among them."""
