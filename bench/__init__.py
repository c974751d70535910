"""The measurements of docs/performance.md. `python -m bench --help` lists them."""
