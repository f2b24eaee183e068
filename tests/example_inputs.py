"""Documents, invoices and a video for the examples in examples/pipelines."""

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.pdfs import pdf
from tests import clips
from tests.documents import at
from tests.speech import RATE, samples, speak

QUESTION = "How many days of holiday does an employee get?"
DOCUMENTS = {
    "handbook.pdf": [
        ("Working hours", "The office is open from eight in the morning until six in the evening."),
        ("Holidays", "Each employee gets 28 days of paid holiday a year, besides public holidays."),
    ],
    "kitchen.pdf": [("Coffee", "Descale the coffee machine on the first Monday of each month.")],
}
INVOICES = {
    "a.pdf": {"number": "A-1042", "date": "2026-03-14", "seller": "Harbour Paper Ltd", "total": 412.5},
    "b.pdf": {"number": "77310", "date": "2026-07-02", "seller": "Alder Tools", "total": 98.4},
}
SCENES = [("red", "The doctor opened the window."), ("blue", "My brother walked to the station.")]
SCENE_SECONDS = 4


def document(pages):
    return pdf([at(72, 700, heading, 20) + at(72, 660, words) for heading, words in pages])


def invoice(number, date, seller, total):
    lines = [f"Seller: {seller}", f"Invoice number: {number}", f"Date: {date}", f"Total: {total:.2f} EUR"]
    return pdf([at(72, 720, "Invoice", 22) + "".join(at(72, 670 - 40 * n, line) for n, line in enumerate(lines))])


def video():
    """A red circle on white, and then a blue square on black, each with a spoken sentence."""
    frames = []
    sound = np.zeros(len(SCENES) * SCENE_SECONDS * RATE, np.int16)
    for number, (colour, words) in enumerate(SCENES):
        picture = Image.new("RGB", (320, 240), "black" if number else "white")
        draw = ImageDraw.Draw(picture)
        (draw.rectangle if number else draw.ellipse)((90, 50, 230, 190), colour)
        frames += [np.asarray(picture)] * 5 * SCENE_SECONDS
        speech = (samples(speak(words)) * 2**15).astype(np.int16)
        start = number * SCENE_SECONDS * RATE
        sound[start : start + len(speech)] = speech
    return clips.write(frames, 5, format="matroska", sound=sound, sound_rate=RATE)
