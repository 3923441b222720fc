"""Draw the sample pictures that lie beside this file: python assets/draw_samples.py"""

import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

INK = "#26221f"


def canvas(width: int, height: int, colour: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (width, height), colour)
    return image, ImageDraw.Draw(image)


def shapes() -> Image.Image:
    image, draw = canvas(1536, 1024, "white")
    draw.circle((290, 512), 200, fill="#e02424")
    draw.rectangle((580, 332, 960, 712), fill="#1c56d8")
    draw.polygon([(1030, 712), (1460, 712), (1245, 322)], fill="#1a9e42")
    return image


def receipt() -> Image.Image:
    items = {"Cappuccino": 4.50, "Croissant": 3.25, "Orange juice": 3.75, "Blueberry muffin": 3.00}
    image, draw = canvas(1024, 1280, "#b98f68")
    torn_edge = [(x, 1190 + 22 * (tooth % 2)) for tooth, x in enumerate(range(912, 111, -25))]
    draw.polygon([(112, 70), (912, 70), *torn_edge], fill="#fffdf8")

    def write(x: int, y: int, text: str, size: int, anchor: str) -> None:
        draw.text((x, y), text, INK, ImageFont.load_default(size), anchor)

    def entry(y: int, name: str, price: float, size: int) -> None:
        write(172, y, name, size, "lm")
        write(852, y, f"${price:.2f}", size, "rm")

    write(512, 190, "SUNRISE CAFE", 88, "mm")
    write(512, 285, "12 Harbour Street", 44, "mm")
    for y in (360, 820):
        for x in range(172, 852, 29):
            draw.line((x, y, x + 14, y), INK, 4)
    for line, (name, price) in enumerate(items.items()):
        entry(448 + 95 * line, name, price, 56)
    entry(920, "TOTAL", sum(items.values()), 76)
    write(512, 1085, "Thank you!", 50, "mm")
    return image


def house() -> Image.Image:
    image, draw = canvas(1536, 1152, "#9ad6f7")
    draw.ellipse((-700, 780, 2236, 1700), fill="#6fbf5a")

    def from_sun(degrees: int, distance: int) -> tuple[float, float]:
        angle = math.radians(degrees)
        return 1290 + distance * math.cos(angle), 220 + distance * math.sin(angle)

    draw.circle(from_sun(0, 0), 100, fill="#ffd426")
    for degrees in range(0, 360, 30):
        draw.line([from_sun(degrees, 125), from_sun(degrees, 180)], "#ffd426", 16)

    for x, y, radius in [(170, 200, 52), (255, 172, 80), (345, 192, 60)]:
        draw.circle((x, y), radius, fill="white")
    draw.rectangle((170, 200, 345, 252), fill="white")

    draw.rectangle((1135, 700, 1205, 950), fill="#7a4b28")
    for x, y, radius in [(1075, 690, 105), (1265, 690, 105), (1170, 585, 130), (1170, 690, 95)]:
        draw.circle((x, y), radius, fill="#2b8a3e")

    draw.polygon([(490, 940), (610, 940), (700, 1152), (440, 1152)], fill="#e3cfa4")
    draw.rectangle((690, 350, 760, 520), fill="#8c3b2b")
    draw.rectangle((260, 570, 840, 940), fill="#fff1d6")
    draw.polygon([(195, 580), (905, 580), (550, 290)], fill="#d43a2f")
    draw.rectangle((490, 710, 610, 940), fill="#7a4b28")
    draw.circle((588, 830), 9, fill="#ffd426")
    for x in (310, 660):
        draw.rectangle((x, 670, x + 130, 800), "#bfe6fb", "#7a4b28", 10)
        draw.line((x + 65, 670, x + 65, 800), "#7a4b28", 8)
        draw.line((x, 735, x + 130, 735), "#7a4b28", 8)
    return image


if __name__ == "__main__":
    for picture in (shapes, receipt, house):
        # Drawn at twice the size, since ImageDraw does not smooth edges.
        picture().reduce(2).save(Path(__file__).with_name(f"{picture.__name__}.png"), optimize=True)
