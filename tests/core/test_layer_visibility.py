"""What a viewer shows decides what the text layer gives."""

import string

import pytest

from benchmarks.pdfs import pdf, prose, text
from tests.documents import at, mapped_font, standard_font, stream, with_font_map
from tests.layer import markdown, plan, read

SHOWN = at(60, 700, "Pay 120 by Friday.")
SECRET = at(60, 600, "Secret 999")
SOUND = prose(0, lines=6)


def with_resources(content, resources, **options):
    # `pdf` names only fonts. The second /Resources of the page's dictionary replaces the first.
    return pdf([content], page=f"/Resources << /Font << /F1 3 0 R >> {resources} >>", **options)


HIDDEN = {
    "invisible": pdf([f"{SHOWN} 3 Tr {SECRET}"]),
    "only a clip": pdf([f"{SHOWN} 7 Tr {SECRET}"]),
    "white": pdf([f"{SHOWN} 1 g {SECRET}"]),
    "nearly white": pdf([f"{SHOWN} 0.98 g {SECRET}"]),
    "white in CMYK": pdf([f"{SHOWN} 0 0 0 0 k {SECRET}"]),
    "black on black": pdf([f"{SHOWN} 50 590 200 30 re f {SECRET}"]),
    "blacked out": pdf([f"{SHOWN} {SECRET} 50 590 200 30 re f"]),
    "whited out": pdf([f"{SHOWN} {SECRET} 1 g 50 590 200 30 re f"]),
    "under an image": pdf([f"{SHOWN} {SECRET} 200 0 0 12 50 598 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI"]),
    "clipped": pdf([f"{SHOWN} 0 0 10 10 re W n {SECRET}"]),
    "off the page": pdf([SHOWN + at(700, 600, "Secret 999") + at(60, -40, "Secret 999")]),
    "outside the crop box": pdf([SHOWN + SECRET], page="/CropBox [0 650 595 842]"),
    "microscopic": pdf([SHOWN + at(60, 600, "Secret 999", size=0.4)]),
    "transparent": with_resources(f"{SHOWN} /G gs {SECRET}", "/ExtGState << /G << /ca 0 >> >>"),
    "in a hidden layer": with_resources(
        f"{SHOWN} /OC /L BDC {SECRET} EMC",
        "/Properties << /L 4 0 R >>",
        catalog="/OCProperties << /OCGs [4 0 R] /D << /OFF [4 0 R] >> >>",
        more=["<< /Type /OCG /Name (L) >>"],
    ),
    "outside its form's box": with_resources(
        f"{SHOWN} /X Do", "/XObject << /X 4 0 R >>", more=[stream(SECRET, "/Subtype /Form /BBox [0 0 9 9]")]
    ),
    "under an annotation": pdf(
        [SHOWN + SECRET], page="/Annots [<< /Subtype /Square /Rect [50 590 250 620] /IC [0 0 0] /F 4 >>]"
    ),
    "invisible over other text": pdf([f"{SHOWN} 3 Tr {at(60, 700, 'Pay 999 by Monday.')}"]),
    "white under other text": pdf([f"1 g {at(60, 700, 'Wire 999 to Zurich')} 0 g {SHOWN}"]),
    "clipped over other text": pdf([f"{SHOWN} 0 0 10 10 re W n {at(60, 700, 'Wire 999 to Zurich')}"]),
    "overwritten": pdf([f"{at(60, 700, 'Pay 999 by Monday.')} 1 g 50 690 200 30 re f 0 g {SHOWN}"]),
}


@pytest.mark.parametrize("way", HIDDEN)
def test_hidden_text_stays_out(way):
    page = read(HIDDEN[way])
    assert (page["markdown"].partition("\n\n![")[0], page["status"]) == ("Pay 120 by Friday.", "ok")


def test_a_corrected_amount_is_the_one_on_top():
    correction = f"1 g 83 696 23 14 re f 0 g {at(84, 700, '450')}"
    assert markdown(pdf([SHOWN + correction])) == "Pay 450 by Friday."


@pytest.mark.parametrize(
    "content",
    [
        f"50 690 200 30 re f 1 g {SHOWN}",
        f"0.8 g {SHOWN}",
        f"1 1 0 rg {SHOWN}",
        f"1 Tr {SHOWN}",
        SHOWN + at(60.3, 700, "Pay 120 by Friday."),
        f"0.6 g {at(60.8, 699.2, 'Pay 120 by Friday.')} 0 g {SHOWN}",
    ],
    ids=["white on black", "light grey", "yellow", "outlined", "drawn twice", "with a shadow"],
)
def test_text_that_shows_is_there_once(content):
    assert markdown(pdf([content])) == "Pay 120 by Friday."


@pytest.mark.parametrize("font", ["Helvetica", "Times-Italic", "Courier", "Helvetica-BoldOblique"])
@pytest.mark.parametrize("size", [6, 12, 40])
def test_every_glyph_of_a_sound_font_is_kept(font, size):
    characters = string.ascii_letters + string.digits + ".,:;!?[]/|'-+=%&@"
    lines = [characters[start : start + 14] for start in range(0, len(characters), 14)]
    content = "".join(at(20, 780 - 2 * size * row, line, size, "F2") for row, line in enumerate(lines))
    found = "".join(block.all_text for block in plan(pdf([content], more=[standard_font(font)])).blocks)
    assert sorted("".join(found.replace("\\", "").split())) == sorted(characters)


LIES = {
    "one digit for another": ("Total 1250", {"1": "7"}),
    "two digits swapped": ("Total 4200", {"4": "2", "2": "4"}),
    "shifted letters": ("The harbour opens", {c: chr(ord(c) + 1) for c in string.ascii_lowercase[:-1]}),
    "punctuation for letters": ("The harbour opens", dict(zip("Theabouprns", "!\"#$%&'()*+", strict=True))),
    "private use": ("The harbour opens", {c: chr(0xE000 + ord(c)) for c in string.ascii_letters}),
    "Chinese for Latin": ("The harbour opens", {c: chr(0x4E00 + ord(c)) for c in string.ascii_letters}),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_wrong_font_map_is_not_believed(lie):
    shown, claims = LIES[lie]
    data = with_font_map(SOUND, shown, claims)
    page = read(data)
    assert " ".join(page["markdown"].split()).startswith(" ".join(SOUND))
    assert shown.translate(str.maketrans(claims)).split()[-1] not in page["markdown"]
    (unread,) = page["unread"]
    assert (page["status"], unread["top_left_y"] < 2 * 442 < unread["bottom_right_y"]) == ("incomplete", True)
    assert [crop.kind for crop in plan(data).crops.values()] == ["text"]


def test_actual_text_that_lies_is_not_believed():
    lie = f"/Span << /ActualText (9476) >> BDC {at(60, 400, '1250')} EMC"
    page = read(pdf([f"{text(SOUND)} {lie}"]))
    assert ("9476" in page["markdown"], page["status"]) == (False, "incomplete")


def test_a_page_whose_whole_layer_is_wrong_or_unseen_is_a_scan():
    shifted = mapped_font({c: chr(ord(c) + 1) for c in string.ascii_lowercase[:-1]})
    assert plan(pdf([text(SOUND).replace("/F1", "/F2")], more=shifted)).is_scan
    assert plan(pdf([f"50 50 m 90 300 200 20 300 400 c S 3 Tr {text(SOUND)}"])).is_scan
    assert read(pdf([f"3 Tr {text(SOUND)}"]))["status"] == "blank"
    assert not plan(pdf([text(SOUND)])).is_scan
