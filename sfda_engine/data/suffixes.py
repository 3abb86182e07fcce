"""Telling an image file by its name."""

READABLE = (
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "bmp", "dib", "gif", "tif", "tiff", "webp"),
    *("avif", "pnm", "ppm", "pgm", "pbm", "jp2", "j2k", "jpx", "jpf", "tga", "pcx", "qoi", "psd"),
)
# The others are listed so that they are reported as unreadable, and keep their place in a list.
SUFFIXES = (*READABLE, "heic", "heif", "jxl", "dng", "cr2", "cr3", "nef", "arw", "dcm", "exr")
_DOTTED = tuple(f".{suffix}" for suffix in SUFFIXES)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_DOTTED)
