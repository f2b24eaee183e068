"""Joins a block of the text layer with the model's reading of its crop.

Where the layer is sound, its characters win. The model gives the structure, and whatever the layer does not know.
"""

import re
from collections import Counter
from dataclasses import replace
from difflib import SequenceMatcher, get_close_matches

from triptych.documents.layer.latex import symbols
from triptych.text.page import UNKNOWN, Block

# The least mean log probability of a word's tokens, on average over a block, for text that only a picture has.
_MIN_LOGPROB = -0.35
_TOKEN = re.compile(rf"</?su[pb]>|[\w{UNKNOWN}]+|\s+|.", re.DOTALL)


def reconcile(block: Block, read: list[Block]) -> list[Block]:
    """`read` is what the model wrote for the block's crop. It is empty if no model has run."""
    with_text = [each for each in read if each.all_text]
    if block.label == "picture":
        return [block, *_picture_text(read)]
    if not with_text:
        return [block]
    if block.label == "formula":
        return [_formula(block, with_text[0])]
    text = block.all_text
    if 2 * text.count(UNKNOWN) > len("".join(text.split())):
        return [replace(each, label=block.label, mark=block.mark) if block.mark else each for each in with_text]
    if block.label == "table" and UNKNOWN not in text:
        return [_table(block, with_text)]
    return [_mended(block, with_text)]


def _picture_text(read: list[Block]) -> list[Block]:
    """A parser may turn a chart into a table of values that it has estimated, which the picture does not print."""
    charts = {each.box for each in read if each.label == "picture"}
    return [each for each in read if each.all_text and each.box not in charts and _is_sure(each)]


def _is_sure(block: Block) -> bool:
    means = [sum(logprobs) / len(logprobs) for _, logprobs in block.scores]
    return not means or sum(means) / len(means) > _MIN_LOGPROB


def _formula(block: Block, read: Block) -> Block:
    """The model's LaTeX is taken if it has the layer's symbols, or can be given them. If not, the layer's stays."""
    latex = re.sub(
        r"(?s)^\\begin\{array\} *\{ *\w *\} *\{((?:(?!\\\\|&).)*)\} *\\end\{array\}$", r"\1", read.text
    ).strip()
    wanted = [symbol for symbol, _ in symbols(block.text)]
    written = symbols(latex)
    if Counter(symbol for symbol, _ in written) != Counter(wanted):
        opcodes = SequenceMatcher(None, [symbol for symbol, _ in written], wanted, autojunk=False).get_opcodes()
        for operation, start, end, other_start, other_end in reversed(opcodes):
            if operation == "replace" and end - start == other_end - other_start:
                for (_, place), symbol in reversed(
                    list(zip(written[start:end], wanted[other_start:other_end], strict=True))
                ):
                    if symbol != UNKNOWN:
                        latex = f"{latex[: place.start]}{symbol} {latex[place.stop :]}"
    final = Counter(symbol for symbol, _ in symbols(latex))
    missing = Counter(symbol for symbol in wanted if symbol != UNKNOWN) - final
    extra = final - Counter(wanted)
    is_whole = read.label == "formula" and _is_balanced(latex)
    if missing or extra.total() > wanted.count(UNKNOWN) or not is_whole:
        return block
    return replace(block, text=latex, source="model", scores=read.scores)


def _is_balanced(latex: str) -> bool:
    plain = re.sub(r"\\[{}]", "", latex)
    pairs = ((r"\{", r"\}"), (r"\\left\b", r"\\right\b"), (r"\\begin\b", r"\\end\b"))
    return all(len(re.findall(opens, plain)) == len(re.findall(closes, plain)) for opens, closes in pairs)


def _table(block: Block, read: list[Block]) -> Block:
    """The model's cells are taken if each of the layer's words finds its place in them, and no other word is there."""
    tables = [each for each in read if each.cells]
    if len(tables) != 1:
        return block
    unused = Counter(word for cell in block.cells for word in cell.text.split())
    written = [cell.text.split() for cell in tables[0].cells]
    misread = []
    for words in written:
        for index, word in enumerate(words):
            if unused[word]:
                unused[word] -= 1
            else:
                misread.append((words, index))
    for words, index in misread:
        candidates = get_close_matches(words[index], list(+unused), n=2)
        if len(candidates) != 1:
            return block
        words[index] = candidates[0]
        unused[candidates[0]] -= 1
    if +unused:
        return block
    cells = (replace(cell, text=" ".join(words)) for cell, words in zip(tables[0].cells, written, strict=True))
    return replace(block, cells=tuple(cells), source="model", scores=tables[0].scores)


def _mended(block: Block, read: list[Block]) -> Block:
    """Replaces each of the layer's words that has an unknown glyph by what the model wrote in its place."""
    texts = [block.text, *(cell.text for cell in block.cells)]
    tokens = [_TOKEN.findall(text) for text in texts]
    places = [(row, index) for row in tokens for index, token in enumerate(row) if token.strip() and token[0] != "<"]
    theirs = [match for match in _TOKEN.finditer(" ".join(each.all_text for each in read)) if match[0].strip()]
    ours = [row[index] for row, index in places]
    matcher = SequenceMatcher(None, ours, [match[0] for match in theirs], autojunk=False)
    for operation, start, end, other_start, other_end in matcher.get_opcodes():
        unknown = [position for position in range(start, end) if UNKNOWN in ours[position]]
        if operation != "replace" or not unknown:
            continue
        written = theirs[other_start:other_end]
        # The crop may hold only some of the block's lines, so sound words at either end need have no counterpart.
        if end - start != len(written):
            start, end = unknown[0], unknown[-1] + 1
        if end - start == len(written):
            replacements = {position: written[position - start][0] for position in unknown}
        elif not block.cells and len(written) <= 2 * (end - start) + 2:
            whole = written[0].string[written[0].start() : written[-1].end()]
            replacements = dict.fromkeys(range(start, end), "") | {start: whole}
        else:
            continue
        for position, text in replacements.items():
            row, index = places[position]
            row[index] = text
    text, *cell_texts = ("".join(row) for row in tokens)
    if [text, *cell_texts] == texts:
        return block
    cells = tuple(replace(cell, text=each) for cell, each in zip(block.cells, cell_texts, strict=True))
    text = text if block.label == "code" else re.sub(" {2,}", " ", text)
    mended = replace(block, text=text, cells=cells, scores=tuple(score for each in read for score in each.scores))
    return mended if UNKNOWN in mended.all_text else replace(mended, source="model")
