"""The layout of delimited text: its separator, its header and its quoting."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from mmap import ACCESS_READ, mmap
from pathlib import Path

from nextitem.errors import UserError
from nextitem.exporters.tables import EXPORT_HEADERS
from nextitem.importers.names import EVENT_NAMES, ITEM_NAMES, is_named, normalize_name
from nextitem.importers.options import FileOptions

SEPARATORS = ("::", "\t", ";", ",", "|", " ")  # the rarest in ordinary text first
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
MAX_PREAMBLE_LINES = 20  # titles and export details above the header
STANDARD_NAMES = ["id", *chain(*EVENT_NAMES.values(), *ITEM_NAMES.values())]
NUMBER_OR_DATE = re.compile(r"\s*\d[\d.:/ TZ+-]*")
# A quote that opens a TSV cell and does not close it.
BARE_QUOTE = re.compile(rb'"(?<![^\t\n]")(?!(?:(?:[^"\t]|"")*+|(?:[^"\n]|"")*+)"(?![^\t\n]))')


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # "1", "2"... if there is no header
    has_header: bool
    skip_count: int  # lines before the first data row
    is_padded: bool  # a space follows every separator, so spaces around cells are not data
    is_exported: bool  # by `nextitem export`
    quote: str = field(compare=False, default='"')
    escape: str = field(compare=False, default='"')


def detect_layout(lines: Sequence[str], options: FileOptions) -> Layout:
    """`lines` are a file's first lines, of which at least one is not blank."""
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if re.fullmatch(r'"?sep=.+', lines[filled[0]]) and len(filled) > 1:  # Excel's hint
        del filled[0]
    separators = _rank_separators([lines[index] for index in filled], options.separator)
    explicit_names = [value for name, value in vars(options).items() if name.endswith("_column")]
    explicit_names += list_identifiers(f"{options.sql or ''} {options.items_sql or ''}")
    known_names = {normalize_name(name) for name in explicit_names if name and name[0].isalpha()}

    def count_known_names(candidate: tuple[str, int]) -> int:
        cells = _split_line(lines[candidate[1]], candidate[0])
        count = sum(normalize_name(c) in known_names or is_named(c, *STANDARD_NAMES) for c in cells)
        # One known word beside a number or a date is more likely data: a film called "Title".
        return 0 if count == 1 and any(map(NUMBER_OR_DATE.fullmatch, cells)) else count

    candidates = [(mark, index) for mark in separators for index in filled[:MAX_PREAMBLE_LINES]]
    separator, start = max(candidates, key=count_known_names)
    known_count = count_known_names((separator, start))
    has_header = options.header is not False and known_count > 0
    if has_header and start != filled[0] and known_count == 1:
        # Data may hold a word such as "item" too. A title above a header fills fewer cells.
        first, row = (sum(map(bool, _split_line(lines[i], separator))) for i in (filled[0], start))
        has_header = first < row
    if not has_header:
        separator, start = separators[0], filled[0]
        rows = [_split_line(lines[index], separator) for index in filled]
        has_header = _is_header(rows[0], rows[1:]) if options.header is None else options.header
    cells = _split_line(lines[start], separator)
    return Layout(
        separator=separator,
        names=[(has_header and cell.strip()) or str(index) for index, cell in enumerate(cells, 1)],
        has_header=has_header,
        skip_count=start + has_header,
        is_padded=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]),
        is_exported=lines[start] in EXPORT_HEADERS,
    )


def list_identifiers(sql: str) -> list[str]:
    """Return the words and quoted identifiers of a query, outside its string literals."""
    return [quoted or word for quoted, word in re.findall(r"""'[^']*'|"([^"]+)"|(\w+)""", sql)]


def detect_quoting(paths: Iterable[Path], separator: str) -> tuple[str, str]:
    """Return the quote and its escape. Spark writes `\\"` where RFC 4180 has `""`.

    In `::` files, and in TSV as RecBole and databases write it, a quote is an ordinary character.
    """
    if len(separator) > 1:
        return "", ""
    inside = f"[^{re.escape(separator)}\\n]"
    standard, backslashed = (
        re.compile(f'(?:[^"]++|(?<={inside})"|"(?:{quoted})*+"(?!{inside}))*+'.encode()).fullmatch
        for quoted in ('[^"]++|""', r'(?s:[^"\\]++|\\.)')
    )
    for path in paths:
        with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as text:
            if text.find(b'\\"') >= 0 and not standard(text) and backslashed(text):
                return '"', "\\"
            if separator == "\t" and BARE_QUOTE.search(text):
                return "", ""
    return '"', '"'


def _split_line(line: str, separator: str) -> list[str]:
    if len(separator) > 1:  # such files have no quoting
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator), [])


def _rank_separators(lines: Sequence[str], explicit: str | None) -> list[str]:
    """Rank by the number of lines that a separator splits into equally many cells."""
    if explicit is not None:
        separator = SEPARATOR_NAMES.get(explicit, explicit)
        if not 1 <= len(separator.encode()) <= 4 or set(separator) & set('"\r\n'):
            raise UserError(f"--separator {explicit!r} must be 1 to 4 characters, with no quote.")
        return [separator]

    def count_agreeing_lines(separator: str) -> int:
        widths = [width for line in lines if (width := len(_split_line(line, separator))) > 1]
        return max(map(widths.count, widths), default=0)

    counts = {separator: count_agreeing_lines(separator) for separator in SEPARATORS}
    ranked = sorted(filter(counts.get, counts), key=counts.__getitem__, reverse=True)
    marks = [separator for separator in ranked if separator != " "]
    # A space also separates words, so it needs twice the evidence.
    if marks and 2 * counts[marks[0]] >= counts[" "]:
        return marks
    return [*ranked, ","] if 2 * counts[" "] > len(lines) else [","]


def _is_header(first_row: list[str], other_rows: list[list[str]]) -> bool:
    """An unknown first row is a header if it is words above a column of numbers or dates."""
    is_numeric = re.compile(r"\s*\d").match
    columns = zip(*other_rows, strict=False)
    return not any(map(is_numeric, first_row)) and any(all(map(is_numeric, c)) for c in columns)
