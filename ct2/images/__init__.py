"""Image decoding and encoding. Decoded pixels are upright sRGB in uint8 or uint16."""
