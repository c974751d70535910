"""The controller's part in labelling: NFD's objects, and what comes of them for each node."""
