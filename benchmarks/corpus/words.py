"""Seeded names, numbers and sentences."""

import re
from random import Random


def _list(words: str) -> list[str]:
    return words.split()


NOUNS = _list(
    "harbour estimate filter boundary shipment workflow reservoir instrument population schedule network sample "
    "measurement supplier turbine orchard calibration warehouse forecast signal district procedure budget sensor "
    "distribution committee pipeline survey temperature contract bridge inventory coefficient route office model "
    "specification archive laboratory margin configuration valve transmission crew threshold infrastructure field"
)
ADJECTIVES = _list(
    "annual coastal efficient preliminary regional stable independent narrow seasonal final experimental shared "
    "significant older automatic northern conventional daily sufficient small intermediate revised long-term "
    "low-cost well-known residual external flexible representative second-hand dense municipal"
)
VERBS = _list(
    "reduces supports determines follows exceeds replaces confirms affects underestimates limits describes "
    "improves requires offsets characterises tracks simplifies delays accommodates reflects covers"
)
JOINS = _list("across within after before despite near without under for during beside")
CLAUSES = [", while", ", although", " because", ", and", " whenever", "; however,", " unless", ", so"]
OPENERS = ["In practice,", "As a result,", "By contrast,", "We find that", "Last year", "It\u2019s clear that"]
FIRST_NAMES = _list("Mara Tobias Inés Kwame Yuki Renée Anders Priya Jürgen Leila Owen Sofia")
LAST_NAMES = _list("Halvorn Okendi Brühl Marchetto Lindqvar Tanabe Ferrow Adeyan Castellón Wexley Novarin Quill")
TOWNS = _list("Eastmere Dunhollow Varnstedt Kelbrook Ashcombe Norwick Pellham Stonefield Larkhaven Oxmoor")
MONTHS = _list("January February March April May June July August September October November December")
GOODS = _list("bolt hinge bracket cable gasket washer coupling panel hose clamp bearing flange")
MATERIALS = _list("Steel Brass Copper Nylon Oak Rubber Galvanised Aluminium")
SYLLABLE_END = re.compile(r"(?<=[a-z]{2}[aeiou])(?=[bcdfglmnprstv][aeiou][a-z]{2})|(?<=[a-z][aeiou][nrs])(?=[ct]\w{3})")


def soft_hyphens(text: str) -> str:
    """Marks where words may break, so that no producer needs a hyphenation dictionary."""
    return SYLLABLE_END.sub("\u00ad", text)


class Words(Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def phrase(self) -> str:
        return f"{self.choice(ADJECTIVES)} {self.choice(NOUNS)}"

    def heading(self) -> str:
        tail = self.choice(["", "", f" and {self.choice(NOUNS)}", f" {self.choice(JOINS)} the {self.choice(NOUNS)}"])
        return (self.phrase() + tail).capitalize()

    def title(self) -> str:
        return f"{self.phrase()} {self.choice(JOINS)} the {self.phrase()}".capitalize()

    def person(self) -> str:
        return f"{self.choice(FIRST_NAMES)} {self.choice(LAST_NAMES)}"

    def company(self) -> str:
        return f"{self.choice(LAST_NAMES)} {self.choice(['& Sons', 'Supply Ltd', 'GmbH', 'Works Inc.', 'Trading'])}"

    def date(self, form: int) -> str:
        day = self.randint(1, 28)
        month = self.randint(1, 12)
        year = self.randint(2019, 2026)
        forms = [f"{year}-{month:02}-{day:02}", f"{day:02}.{month:02}.{year}", f"{month}/{day}/{year}"]
        return [*forms, f"{day} {MONTHS[month - 1]} {year}"][form]

    def quantity(self) -> str:
        percent = f"{self.uniform(1, 99):.1f}%"
        count = f"{self.randint(120, 98000):,} units"
        area = f"{self.randint(12, 900)} m<sup>2</sup>"
        span = f"{self.randint(2, 9)}\u2013{self.randint(10, 60)} days"
        return self.choice([percent, percent, count, area, span, f"{self.uniform(0, 9):.2f} kg"])

    def clause(self) -> str:
        subject = self.choice([self.phrase(), self.choice(NOUNS)])
        target = self.phrase()
        if self.chance(0.12):
            target = self.choice(["<b>{}</b>", "<i>{}</i>", "<i>{}</i>", "<a>{}</a>", "\u201c{}\u201d"]).format(target)
        tail = self.choice(["", f" {self.choice(JOINS)} the {self.choice(NOUNS)}", f" by {self.quantity()}"])
        return f"{self.choice(['the', 'the', 'each', 'our', 'this'])} {subject} {self.choice(VERBS)} the {target}{tail}"

    def point(self) -> str:
        text = self.clause()
        return text[0].upper() + text[1:]

    def sentence(self, cite: bool = False) -> str:
        text = f"{self.choice(OPENERS)} {self.clause()}" if self.chance(0.2) else self.point()
        if self.chance(0.45):
            text += f"{self.choice(CLAUSES)} {self.clause()}"
        if cite and self.chance(0.25):
            text += f" [{self.randint(1, 40)}]"
        return text + "."

    def paragraph(self, low: int, high: int, cite: bool = False) -> str:
        return " ".join(self.sentence(cite) for _ in range(self.randint(low, high)))
