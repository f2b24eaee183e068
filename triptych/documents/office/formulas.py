"""Writes as LaTeX the parts of formulas that docling would drop or run together."""

import re
from functools import partial
from typing import Any

from docling.backend.docx.latex.latex_dict import T as MATH_SYMBOLS
from docling.backend.docx.latex.omml import OMML_NS, oMath2Latex

_MATHML = {
    "mfrac": r"\frac{{{0}}}{{{1}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
    "msub": "{{{0}}}_{{{1}}}",
    "msup": "{{{0}}}^{{{1}}}",
    "msubsup": "{{{0}}}_{{{1}}}^{{{2}}}",
    "munder": r"\underset{{{1}}}{{{0}}}",
    "mover": r"\overset{{{1}}}{{{0}}}",
    "munderover": r"\overset{{{2}}}{{\underset{{{1}}}{{{0}}}}}",
}
# Unicode's invisible operators, such as the times between two factors.
_INVISIBLE = re.compile("[\u2061-\u2064]")


def extend_office_math() -> None:
    """docling drops an element that it does not know, and all that stands under a mark that it does not know."""
    oMath2Latex.tag2meth.update(
        sPre=_prescripts,
        borderBox=lambda reader, element: rf"\boxed{{{reader.process_children(element, ('e',))}}}",
        phant=_phantom,
        acc=partial(_marked, oMath2Latex.do_acc),
        groupChr=partial(_marked, oMath2Latex.do_groupchr),
    )


def _prescripts(reader: Any, element: Any) -> str:
    return "{}" + reader.process_children(element, ("sub", "sup", "e"))


def _phantom(reader: Any, element: Any) -> str:
    """It only changes the spacing, unless it is set not to show."""
    text = reader.process_children(element, ("e",))
    return rf"\phantom{{{text}}}" if _property(element, "show") in ("0", "off", "false") else text


def _marked(write: Any, reader: Any, element: Any) -> str:
    """An accent, a brace or an arrow, with what it stands above or below."""
    mark = _property(element, "chr")
    latex = write(reader, element)
    if latex != mark:
        return latex
    is_above = element.tag == f"{OMML_NS}acc" or _property(element, "pos") == "top"
    command = "overset" if is_above else "underset"
    symbol = MATH_SYMBOLS.get(latex) or reader.process_unicode(latex)
    return rf"\{command}{{{symbol.strip()}}}{{{reader.process_children(element, ('e',))}}}"


def _property(element: Any, name: str) -> str | None:
    found = element.find(f"{element.tag}Pr/{OMML_NS}{name}")
    return None if found is None else found.get(f"{OMML_NS}val")


def mathml_to_latex(tag: Any) -> str:
    """Symbols stay Unicode. Of an element that has no form here, the parts are written one after another."""
    children = tag.find_all(recursive=False)
    if tag.name in ("annotation", "annotation-xml", "mphantom"):
        return ""
    if not children:
        text = _INVISIBLE.sub("", tag.get_text().strip())
        text = re.sub(r"[{}$%#&_]", r"\\\g<0>", text.replace("\\", r"\backslash "))
        return rf"\text{{{text}}}" if tag.name == "mtext" else text
    parts = [mathml_to_latex(child) for child in children]
    if tag.name in _MATHML:
        # A damaged element may lack a part.
        return _MATHML[tag.name].format(*parts, "", "")
    text = {"mtable": r" \\ ", "mtr": " & ", "mfenced": ", "}.get(tag.name, " ").join(filter(None, parts))
    around = {"msqrt": (r"\sqrt{", "}"), "mtable": (r"\begin{matrix} ", r" \end{matrix}"), "mfenced": ("(", ")")}
    return text.join(around.get(tag.name, ("", "")))
