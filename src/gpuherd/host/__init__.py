"""The machine: sysfs, device nodes and the vendors' drivers."""
