"""The kubelet's wire formats. `make generate` writes the Python files from the .proto files."""
