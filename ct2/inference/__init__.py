"""The one inference path: decode -> prepare -> predict -> compose -> encode."""
