"""The controller's child, which explains waiting pods."""
