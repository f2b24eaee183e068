"""Reads invoices into a typed table. See docs/example-invoices.md."""

import datetime
import re

from pydantic import BaseModel, Field

from triptych import File, Models

INSTRUCTION = "Give this invoice's number, its date as YYYY-MM-DD, the name of its seller, and its total, as JSON."


class Invoice(BaseModel):
    number: str = Field(max_length=30)
    date: datetime.date
    seller: str = Field(max_length=60)
    total: float


class CheckedInvoice(Invoice):
    # The fields whose values are not printed on the invoice. A person should look at those.
    unverified: list[str]


async def invoice(models: Models, file: File) -> CheckedInvoice:
    """An invoice's number, date, seller and total, from a PDF, a scan or an office file."""
    text = (await models["parse"].parse(file)).markdown
    found = await models["chat"].extract(f"{text}\n\n{INSTRUCTION}", Invoice, max_tokens=200, temperature=0)
    is_printed = {
        "number": bool(found.number) and found.number in text,
        "date": {found.date.year, found.date.day} <= {int(digits) for digits in re.findall(r"\d{1,4}", text)},
        "seller": bool(found.seller) and found.seller.casefold() in text.casefold(),
        "total": found.total in amounts_in(text),
    }
    return CheckedInvoice(**dict(found), unverified=[field for field, is_there in is_printed.items() if not is_there])


def amounts_in(text: str) -> set[float]:
    """It reads 1,234.50 and 1.234,50 alike: a last group of two digits is the cents."""
    amounts = set()
    for whole, cents in re.findall(r"(\d+(?:[.,']\d{3})*)(?:[.,](\d\d))?(?!\d)", text):
        amounts.add(float(re.sub(r"\D", "", whole) + "." + (cents or "0")))
    return amounts
