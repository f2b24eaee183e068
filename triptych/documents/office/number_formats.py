"""Writes a spreadsheet's value as its number format displays it, with the separators and month names of US English.

Where a format is not understood, or would hide the value, the value is written in full.
"""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from itertools import pairwise

# These follow the reader's own regional settings, so they become ISO dates. The second of each is LibreOffice's name.
_REGIONAL_FORMATS = {
    "mm-dd-yy": "yyyy-mm-dd", "m/d/yyyy": "yyyy-mm-dd",
    "m/d/yy h:mm": "yyyy-mm-dd hh:mm", "m/d/yyyy h:mm": "yyyy-mm-dd hh:mm",
    "[$-f800]": "yyyy-mm-dd", "[$-f400]": "hh:mm:ss",
}  # fmt: skip
_TOKEN = re.compile(r'(?is)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[\d.]+)\]")
_COMPARISONS = {
    "<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge, "=": operator.eq, "<>": operator.ne,
}  # fmt: skip
_THOUSANDS = re.compile(r"(?<=\d)(?=(?:\d{3})+$)")
_DIGITS = ("0", "#", "?")
# It has room for the largest double with all its decimals.
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def displayed(value: bool | float | date | time | timedelta, number_format: str) -> str:
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    plain_format = number_format.replace("\\", "").lower()
    number_format = _REGIONAL_FORMATS.get(plain_format) or _REGIONAL_FORMATS.get(plain_format[:8], number_format)
    # openpyxl's copy of the built-in accounting format lacks its semicolons.
    number_format = re.sub(r"(?<=[\\_]\))(?=_\()", ";", number_format)
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if not isinstance(value, int | float):
        return " ".join(_date(value, sections[0]).split()) or str(value)
    tokens, sign = _section_for(value, sections)
    text = " ".join(_number(Decimal(_general(abs(value))), tokens).split())
    # A zero is often shown as a dash, or as nothing.
    return sign + text if re.search(r"\d", text) or not value else _general(value)


def _general(value: float) -> str:
    """A spreadsheet keeps 15 digits, so that 0.1 + 0.2 is 0.3."""
    return str(value) if isinstance(value, int) else f"{value:.15g}".upper()


def _section_for(value: float, sections: list[list[str]]) -> tuple[list[str], str]:
    """The section's tokens, and the minus sign if the section does not write its own."""
    sign = "-" if value < 0 else ""
    conditions = [_CONDITION.search("".join(section)) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](value, float(condition[2])):
                return section, "" if {"-", "\\-", "(", "\\("} & set(section) else sign
        return ["General"], sign
    if value < 0 and len(sections) > 1:
        # A section that differs only by its colour would lose the sign.
        is_marked = re.search(r"[-(\u2212▲▼]|CR|DR", "".join(map(_literal, sections[1])))
        return sections[1], "" if is_marked else sign
    return sections[2 if value == 0 and len(sections) > 2 else 0], sign


def _literal(token: str) -> str:
    """Padding, colours and conditions are no text. [$€-407] is a currency's sign and its locale."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":
        return ""
    return token[1:] if token.startswith("\\") else token.strip('"')


def _number(value: Decimal, tokens: list[str]) -> str:
    """`value` is not negative."""
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places or (not value and {tokens[index] for index in places} == {"?"}):
        general = _general(float(value)) if value % 1 or value > 1e20 else str(int(value))
        shown = {"general": general, "@": general, "?": ""}
        return "".join(shown.get(token.lower(), _literal(token)) for token in tokens)
    start = places[0] - 1 if places[0] and tokens[places[0] - 1] == "." else places[0]
    end = places[-1] + 1
    value *= 100 ** tokens.count("%")
    if "/" in tokens[start:]:
        denominator = re.match(r"[\d#?]*", "".join(tokens[tokens.index("/", start) + 1 :]))
        assert denominator
        end = tokens.index("/", start) + 1 + len(denominator[0])
        body = _fraction(value, denominator[0])
    else:
        # Each comma after the digits divides by a thousand.
        while tokens[end : end + 1] == [","]:
            value /= 1000
            end += 1
        body = _decimal(value, tokens[start : places[-1] + 1])
    return "".join([*map(_literal, tokens[:start]), body, *map(_literal, tokens[end:])])


def _fraction(value: Decimal, denominator: str) -> str:
    """`denominator` is a number, or a placeholder for each digit that it may have."""
    if denominator.isdigit() and int(denominator):
        below = int(denominator)
    else:
        below = Fraction(value).limit_denominator(10 ** max(len(denominator), 1) - 1).denominator
    whole, above = divmod(round(value * below), below)
    return f"{whole or ''} {above}/{below}".strip() if above else str(whole)


def _decimal(value: Decimal, tokens: list[str]) -> str:
    """`tokens` run from the first digit's placeholder to the last one's."""
    exponent = next((index for index, token in enumerate(tokens) if token.lower() in ("e+", "e-")), None)
    if exponent is not None:
        step = max(len("".join(tokens[:exponent]).partition(".")[0]), 1)
        power = value.adjusted() // step * step if value else 0
        digits = len(tokens) - exponent - 1
        return f"{_decimal(value.scaleb(-power), tokens[:exponent])}E{power:+0{digits + 1}}"
    point = tokens.index(".") if "." in tokens else len(tokens)
    before = tokens[:point]
    after = [token for token in tokens[point:] if token in _DIGITS]
    rounded = value.quantize(Decimal(1).scaleb(-len(after)), context=_EXACT)
    whole, _, decimals = f"{rounded:f}".partition(".")
    decimals = decimals.rstrip("0").ljust(after.count("0"), "0")
    whole = whole.lstrip("0").zfill(before.count("0"))
    whole = _THOUSANDS.sub(",", whole) if "," in before else _fill_places(whole, before)
    return f"{whole}.{decimals}" if decimals else whole


def _fill_places(digits: str, tokens: list[str]) -> str:
    """Fills the placeholders from the right, around any text between them, as in a telephone number."""
    text = ""
    for token in reversed(tokens):
        if token in _DIGITS:
            text = digits[-1:] + text
            digits = digits[:-1]
        else:
            text = _literal(token) + text
    return digits + text


def _date(value: date | time | timedelta, tokens: list[str]) -> str:
    """It is empty for a format with a code that is not understood, such as that of a Japanese era."""
    if isinstance(value, timedelta):
        if value < timedelta(0):
            return f"-{_date(-value, tokens)}"
        moment = datetime.min + value
    elif isinstance(value, time):
        moment = datetime.combine(datetime.min, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [token.lower() for token in tokens]
    fields = [
        (index, code.strip("[]")[0]) for index, code in enumerate(codes) if re.match(r"\[?[ymdhs](?!ag|el)", code)
    ]
    # An m stands for minutes after hours or before seconds, and otherwise for the month.
    minutes = {second for (_, a), (second, b) in pairwise(fields) if a + b == "hm"}
    minutes |= {first for (first, a), (_, b) in pairwise(fields) if a + b == "ms"}
    has_twelve_hours = "am/pm" in codes or "a/p" in codes
    text = ""
    for index, code in enumerate(codes):
        if code in ("e", "g", "b", "general"):
            return ""
        if index in minutes and code.startswith("m"):
            text += str(moment.minute).zfill(len(code))
        else:
            text += _date_field(moment, code, has_twelve_hours) or _literal(tokens[index])
    return text


def _date_field(moment: datetime, code: str, has_twelve_hours: bool) -> str | None:
    names = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "y": "%y", "yy": "%y", "am/pm": "%p"}
    if code in names:
        return moment.strftime(names[code])
    if code in ("mmmmm", "a/p"):
        return moment.strftime("%p" if code == "a/p" else "%b")[0]
    if elapsed := re.fullmatch(r"\[(h+|m+|s+)\]", code):
        unit = timedelta(seconds={"h": 3600, "m": 60, "s": 1}[code[1]])
        return str((moment - datetime.min) // unit).zfill(len(elapsed[1]))
    hour = (moment.hour % 12 or 12) if has_twelve_hours else moment.hour
    numbers = {"y": moment.year, "m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    if code[0] not in numbers:
        return None
    letters, point, zeros = code.partition(".")
    return str(numbers[code[0]]).zfill(len(letters)) + point + f"{moment.microsecond:06}"[: len(zeros)]
