"""Draws a caption's attention maps, as Figure 9 of L-CoDer's appendix does."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_TILE, _CELL, _LINE, _MARGIN = 128, 30, 20, 110  # sizes in pixels


def draw_caption_attention(
    lightness: np.ndarray, words: list[str], maps: np.ndarray, occms: np.ndarray
) -> Image.Image:
    """Draws each layer's maps [rows, columns, W] before and after its OCCM, and the OCCM."""
    height = max(8, min(2 * _TILE, round(_TILE * lightness.shape[0] / lightness.shape[1])))
    gray = np.asarray(Image.fromarray(lightness / 100).resize((_TILE, height)))
    left = _MARGIN + len(words) * (_TILE + 4) + _MARGIN
    layer_height = max(2 * (height + 4), len(words) * _CELL + _MARGIN // 2) + 2 * _LINE
    sheet = Image.new("RGB", (left + len(words) * _CELL + 8, len(maps) * layer_height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for layer, (raw_maps, occm) in enumerate(zip(maps, occms, strict=True)):
        top, centered = layer * layer_height + _LINE, raw_maps - raw_maps.mean(axis=(0, 1))
        for row, (title, logits) in enumerate((("before", centered), ("after", centered @ occm))):
            y = top + row * (height + 4)
            draw.text((4, y), f"Layer {layer + 1},\n{title} the OCCM", "black", font)
            # One scale per row, so that a word with no matching region stays dark.
            heat = (logits / max(float(logits.max()), 1e-6)).clip(0, 1).astype(np.float32)
            for index, word in enumerate(words):
                x = _MARGIN + index * (_TILE + 4)
                draw.text((x, top - _LINE + 3), word, "black", font)
                sheet.paste(_render_heat_map(gray, heat[..., index]), (x, y))
        _draw_occm(sheet, words, occm, left, top)
    return sheet


def _render_heat_map(gray: np.ndarray, heat: np.ndarray) -> Image.Image:
    resized = np.asarray(Image.fromarray(heat).resize(gray.shape[::-1], Image.Resampling.BILINEAR))
    blended = 0.4 * gray[..., None] + resized[..., None] * (0.7, 0.6, 0.1)
    return Image.fromarray((255 * blended.clip(0, 1)).astype(np.uint8))


def _draw_occm(sheet: Image.Image, words: list[str], occm: np.ndarray, left: int, top: int) -> None:
    """Rows are objects, and columns are colors."""
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    for row, word in enumerate(words):
        y = top + row * _CELL
        draw.text((left - 6, y + _CELL / 2), word, "black", font, anchor="rm")
        label = Image.new("RGB", (_MARGIN // 2 + _LINE - 4, _CELL), "white")
        ImageDraw.Draw(label).text((2, _CELL / 2), word, "black", font, anchor="lm")
        sheet.paste(label.rotate(-90, expand=True), (left + row * _CELL, top + len(words) * _CELL))
        for column, value in enumerate(occm[row]):
            x, shade = left + column * _CELL, round(245 - 200 * value)
            draw.rectangle((x, y, x + _CELL - 2, y + _CELL - 2), (shade, shade, 255))
            text_color = "white" if value > 0.5 else "black"
            draw.text((x + _CELL / 2, y + _CELL / 2), f"{value:.1f}", text_color, font, anchor="mm")
