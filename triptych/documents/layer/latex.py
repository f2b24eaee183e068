"""Writes the words of a formula as LaTeX, from their fonts and positions, and lists the symbols of any LaTeX."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from triptych.documents.layer.words import Word

_GREEK_NAMES = """alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho varsigma
sigma tau upsilon varphi chi psi omega"""
_GREEK = {chr(0x3B1 + index): name for index, name in enumerate(_GREEK_NAMES.split()) if name != "omicron"}
_OTHERS = """Γ Gamma Δ Delta ∆ Delta Θ Theta Λ Lambda Ξ Xi Π Pi Σ Sigma Φ Phi Ψ Psi Ω Omega Ω Omega ϵ epsilon ϕ phi
ϑ vartheta ϱ varrho µ mu ∑ sum ∏ prod ∫ int ∬ iint ∮ oint ⋃ bigcup ⋂ bigcap ∂ partial ∇ nabla ∞ infty ± pm ∓ mp × times
÷ div ⋅ cdot · cdot ∘ circ ◦ circ ⊕ oplus ⊗ otimes ≤ leq ≥ geq ≠ neq ≈ approx ≡ equiv ∼ sim ≃ simeq ≅ cong ∝ propto ≪ ll
≫ gg ∈ in ∉ notin ⊂ subset ⊆ subseteq ⊃ supset ⊇ supseteq ∪ cup ∩ cap ∅ emptyset ∀ forall ∃ exists ¬ neg ∧ wedge ∨ vee
→ to ← leftarrow ↔ leftrightarrow ⇒ Rightarrow ⇐ Leftarrow ⇔ Leftrightarrow ↦ mapsto ⟨ langle ⟩ rangle ⌊ lfloor
⌋ rfloor ⌈ lceil ⌉ rceil ′ prime … ldots ⋯ cdots ℓ ell ℏ hbar ⊥ perp ⊤ top † dagger √ surd"""  # noqa: RUF001
COMMANDS = _GREEK | dict(zip(_OTHERS.split()[::2], _OTHERS.split()[1::2], strict=True))
FUNCTIONS = frozenset(
    ["sin", "cos", "tan", "cot", "sec", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "log", "ln", "exp", "lim",
     "max", "min", "sup", "inf", "det", "dim", "arg", "gcd", "deg"]
)  # fmt: skip
_REPLACED = {
    "\u2212": "-", "\u2013": "-", "\u2217": "*", "\u2223": "|", "\u2225": r"\|", "\\": r"\backslash ", "~": r"\sim ",
    "^": r"\wedge ", **{each: f"\\{each}" for each in "{}#$%&_"},
}  # fmt: skip
_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0307": "dot", "\u0308": "ddot", "\u20d7": "vec"}
# Commands that give the same symbol, or one that a model cannot be expected to tell from it.
_SAME = {
    "le": "leq", "ge": "geq", "ne": "neq", "rightarrow": "to", "epsilon": "varepsilon", "phi": "varphi",
    "dots": "ldots", "cdots": "ldots",
}  # fmt: skip
_NAMES = {*COMMANDS.values(), *_SAME}
_TOKEN = re.compile(
    r"\\begin\s*\{array\}\s*\{[^}]*\}|\\(?:begin|end)\s*\{[^}]*\}"
    r"|(?P<symbol>\\math(?:bf|cal|bb)(?:\s*\{\s*\w\s*\}|\s+\w)|\\[a-zA-Z]+|[^\W_]|[-+=<>'\ufffd])|\\."
)


def to_latex(words: Sequence[Word]) -> str:
    """The words stand on one line, with their superscripts and subscripts."""
    words = sorted(words, key=lambda word: word.box.left)
    if not words:
        return ""
    size = max(word.size for word in words)
    baseline = next(word.baseline for word in words if word.size > 0.88 * size)

    def is_script(word: Word) -> bool:
        return word.size < 0.88 * size and (abs(word.baseline - baseline) > 0.06 * size or word.size < 0.62 * size)

    latex = ""
    for are_scripts, group in groupby(words, is_script):
        run = list(group)
        if not are_scripts:
            latex += "".join(map(_word, run))
            continue
        latex = latex.rstrip() or "{}"
        for sign, is_above in (("_", False), ("^", True)):
            if script := [word for word in run if (word.baseline < baseline - 0.02 * size) == is_above]:
                latex += f"{sign}{{{to_latex(script)}}}"
    return re.sub(r" (?![a-zA-Z\d])", "", latex)


def symbols(latex: str) -> list[tuple[str, slice]]:
    """The letters, digits and operators that it prints, each in one spelling, and where each is written."""
    found = []
    for match in _TOKEN.finditer(latex):
        symbol = re.sub(r"(bf|cal|bb) +(\w)$", r"\1{\2}", match["symbol"] or "").replace(" ", "")
        name = symbol.removeprefix("\\")
        place = slice(*match.span())
        if symbol == "'":
            found.append((r"\prime", place))
        elif symbol.startswith("\\") and name in FUNCTIONS:
            found += [(letter, place) for letter in name]
        elif symbol.startswith("\\") and name in _NAMES:
            found.append((f"\\{_SAME.get(name, name)}", place))
        elif len(symbol) == 1 or symbol.endswith("}"):
            found.append((symbol, place))
    return found


def _word(word: Word) -> str:
    if word.latex:
        return word.latex
    if word.font.italic or word.font.math:
        return "".join(_character(each, word) for each in _characters(word.text))

    def written(match: re.Match[str]) -> str:
        if match["name"]:
            return f"\\{match[0]} " if match[0] in FUNCTIONS else rf"\operatorname{{{match[0]}}}"
        return _character(match[0], word)

    return re.sub(r"(?P<name>[a-zA-Z]{2,})|.[\u0300-\u036f\u20d7]?", written, word.text)


def _characters(text: str) -> list[str]:
    return re.findall(r".[\u0300-\u036f\u20d7]?", text)


def _character(character: str, word: Word) -> str:
    if character in COMMANDS:
        return f"\\{COMMANDS[character]} "
    base, *marks = list(unicodedata.normalize("NFD", character))
    if marks and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{_character(base, word).strip()}}}"
    name = unicodedata.name(base, "")
    if name.startswith(("MATHEMATICAL", "DOUBLE-STRUCK", "PLANCK")):
        character = unicodedata.normalize("NFKC", base)[0]
        if character in COMMANDS:
            return f"\\{COMMANDS[character]} "
    if character.isascii() and character.isalpha():
        font = word.font.name.upper()
        if "DOUBLE-STRUCK" in name or font.startswith("MSBM"):
            return rf"\mathbb{{{character}}}"
        if "SCRIPT" in name or font.startswith(("CMSY", "LMMATHSYMBOLS")):
            return rf"\mathcal{{{character}}}"
        if "BOLD" in name or word.font.bold:
            return rf"\mathbf{{{character}}}"
    return _REPLACED.get(character, character)
