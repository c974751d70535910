"""The kubelet and the container runtime: gRPC, checkpoints and CDI files."""
