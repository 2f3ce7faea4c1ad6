"""Measurements of Ebbtide's speed and size. `python -m benchmarks --help` lists them."""
