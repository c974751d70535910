"""Values and API objects. Nothing here does I/O."""
