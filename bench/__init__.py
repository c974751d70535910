"""The benchmarks behind docs/performance.md. `python -m bench --help` lists them."""
