"""CIE Lab conversion, the 313 color tokens, and the statistics for the color prior and masks."""
