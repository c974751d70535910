"""The controller's child that works out why pods wait. It has caches of its own, and it only reads."""
