"""Writes `formats/`: one picture as each kind of file that clients send.

Upright and on white, the picture is 48 by 32 pixels. Its quarters are red, green, blue and white, in reading order.
The files whose names start with `grey` have four greys instead.
"""

from collections.abc import Sequence
from pathlib import Path

from PIL import ExifTags, Image

FOLDER = Path(__file__).parent / "formats"
COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200), (255, 255, 255)]
GREYS = [0, 85, 170, 255]
# For each value of EXIF's orientation, what is done to the upright picture to store it.
STORED = {
    3: Image.Transpose.ROTATE_180,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def quarters(mode: str, values: Sequence[int | tuple[int, ...]]) -> Image.Image:
    picture = Image.new(mode, (48, 32))
    for index, value in enumerate(values):
        picture.paste(Image.new(mode, (24, 16), value), (index % 2 * 24, index // 2 * 16))
    return picture


def write_all() -> None:
    FOLDER.mkdir(exist_ok=True)
    colour = quarters("RGB", COLOURS)
    colour.save(FOLDER / "plain.png")
    colour.save(FOLDER / "plain.jpg", quality=95)
    colour.save(FOLDER / "progressive.jpg", quality=95, progressive=True)
    colour.convert("CMYK").save(FOLDER / "cmyk.jpg", quality=95)
    colour.save(FOLDER / "lossy.webp", quality=95)
    colour.quantize().save(FOLDER / "palette.png")

    later_frame = Image.new("RGB", colour.size)
    for name in ["animated.gif", "animated.png", "animated.webp"]:
        colour.save(FOLDER / name, save_all=True, append_images=[later_frame], lossless=True)

    # The last quarter is black underneath, as drawing programs leave it.
    transparent = quarters("RGBA", [(*value, 255) for value in COLOURS[:3]])
    for name in ["transparent.gif", "transparent.png", "transparent.webp"]:
        transparent.save(FOLDER / name, lossless=True)

    for orientation, name in [(3, "jpg"), (5, "png"), (6, "jpg"), (8, "webp")]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        colour.transpose(STORED[orientation]).save(FOLDER / f"exif_{orientation}.{name}", exif=exif, quality=95)

    quarters("L", GREYS).save(FOLDER / "grey.jpg", quality=95)
    quarters("I;16", [grey * 257 for grey in GREYS]).save(FOLDER / "grey_16_bit.png")
    quarters("LA", [(0, 255 - grey) for grey in GREYS]).save(FOLDER / "grey_by_alpha.png")


if __name__ == "__main__":
    write_all()
