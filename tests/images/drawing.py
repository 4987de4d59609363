"""Pictures for tests, and messages that hold them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def noise(seed, size=(96, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def shape(kind, colour, size=(512, 128)):
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    draw = ImageDraw.Draw(image)
    {"circle": draw.ellipse, "square": draw.rectangle}[kind]((x - radius, y - radius, x + radius, y + radius), colour)
    return image


def sign(text, size=(512, 128)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((size[0] // 2, size[1] // 2), text, "black", ImageFont.load_default(72), "mm")
    return image


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def part(item):
    if isinstance(item, dict):
        return item
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "image_url", "image_url": {"url": data_url(item)}}


def user(*items):
    return {"role": "user", "content": list(map(part, items))}
