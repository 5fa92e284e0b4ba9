"""A model as a directory: its spec and weights, the hub, import and export."""
