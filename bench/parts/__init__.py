"""One module for each part. Its `measure` takes the options, and yields figures."""
