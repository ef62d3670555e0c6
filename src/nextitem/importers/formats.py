"""Finds the files that a command names and opens them as tables, whatever their format."""

import glob
import gzip
import io
import re
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import replace
from hashlib import file_digest, sha256
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from nextitem.duckdb_session import DuckDbSession, quote_literal
from nextitem.errors import UserError
from nextitem.exporters.tables import EXPORT_HEADERS
from nextitem.importers.context import ReadContext
from nextitem.importers.layout import Layout, detect_layout, detect_quoting
from nextitem.importers.names import has_event_role, is_named
from nextitem.importers.options import FileOptions
from nextitem.importers.tables import MAX_JSON_BYTES, MAX_LINE_BYTES, InputFile, Table

MAX_COLUMNS = 2_000
SAMPLE_LINES = 60
SAMPLE_CHARACTERS = 50_000
JSON_START = re.compile(r'\s*((\[\s*)?\{\s*"|\[\s*\]\s*$)')
JSON_OPTIONS = f"maximum_object_size = {MAX_JSON_BYTES}, hive_partitioning = false"
# An API response has its rows under one key, as in {"orders": [...]}, beside keys like these.
ENVELOPE_KEY = "cursor|next.*|total.*|count|sentat|writekey|context|integrations"
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
UNSUPPORTED_FORMATS = {  # by a pattern for the start of the file
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive. Save or unpack it as CSV",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": "compressed, but not with gzip. Decompress it",
    rb"Obj\x01|ARROW1|SQLite format 3|PGDMP": "binary, and not Parquet. Export it as CSV",
    rb"(?i)\s*<(\?xml|!doctype|html|rss|feed|\w+>\s*<)": "XML or HTML. Convert it to CSV or JSON",
    rb"(.*\n){0,2}[ |+-]*---*[-:]* ?[+|] ?:?--[ |+:-]*\r?\n": "an aligned table, as psql or mysql "
    "prints it. Export it as CSV, with psql --csv or mysql --batch",
    rb"(?i)(--.*\n|/\*.*\n|SET .*\n|\s)*(CREATE TABLE|DROP TABLE|INSERT INTO) ": "an SQL dump. "
    "Export the table as CSV",
    rb"\[?\{'": "rows as Python prints them. Write them with json.dumps",
}


def open_tables(context: ReadContext, paths: Sequence[Path]) -> list[Table]:
    """Open files, directories and glob patterns. Consecutive files that match share a table.

    A file that is an exact copy of an earlier one is left out, as is JSON with no rows.
    """
    files: dict[str, InputFile | None] = {}
    for path in _expand_paths(paths):
        if file := _open_file(context, path):
            files.setdefault(file.digest, file if file.layout or file.columns else None)
    if not files:
        raise UserError(f"{paths[0]} is empty.")
    groups: list[list[InputFile]] = []
    for file in filter(None, files.values()):
        if groups and _can_share_table(groups[-1][0], file):
            groups[-1].append(file)
        else:
            groups.append([file])
    return list(map(_build_table, groups))


def _expand_paths(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
        if not (parts := [part for match in matches for part in _list_parts(match)]):
            raise UserError(f"There is no file at {path}.")
        files += parts
    for directory in sorted({parent for file in files for parent in file.absolute().parents}):
        for pattern, table_format in TABLE_LOGS.items():
            if any(directory.glob(pattern)):
                raise UserError(
                    f"{directory} is a {table_format} table (it has {pattern}), whose files also "
                    "hold deleted rows. Export the table's current rows as Parquet or CSV."
                )
    return files


def _list_parts(path: Path) -> list[Path]:
    """Spark and others leave _SUCCESS, .crc, _temporary/ and empty files among the parts."""
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("[!._]*"))
        if file.is_file()
        and file.stat().st_size
        and not any(re.fullmatch("[._][^=]*", name) for name in file.relative_to(path).parts)
    ]


def _parse_partitions(path: Path) -> dict[str, str]:
    pairs = (name.split("=", 1) for name in path.absolute().parent.parts if "=" in name[1:])
    partitions = {unquote(key): unquote(text.replace(NULL_PARTITION, "")) for key, text in pairs}
    date_parts = [partitions.get(part, "") for part in ("year", "month", "day")]
    return {"date": "-".join(date_parts)} | partitions if all(date_parts) else partitions


def _open_file(context: ReadContext, path: Path) -> InputFile | None:
    """Return None for a file that is blank."""
    session, options = context.session, context.options
    # The copy also keeps DuckDB from reading [ and * in a name as a pattern.
    file = InputFile(str(path), session.generate_path(), {}, _parse_partitions(path))
    context.file_names[str(file.copy)] = file.name
    try:
        with path.open("rb") as raw:
            is_gzip = raw.peek(2)[:2] == b"\x1f\x8b"
            with io.BufferedReader(gzip.open(raw)) if is_gzip else raw as source:
                start = source.peek(4096)[:4096].removeprefix(b"\xef\xbb\xbf")
                for pattern, description in UNSUPPORTED_FORMATS.items():
                    if re.match(pattern, start):
                        raise UserError(f"{path} is {description}.")
                if is_parquet := start.startswith(b"PAR1"):
                    with file.copy.open("wb") as target:
                        shutil.copyfileobj(source, target)
                is_json = not is_parquet and _write_utf8_copy(file, source, options.encoding)
    except UnicodeError as error:
        cause = f"{path} is not {options.encoding.upper()} text."
        raise UserError(f"{cause} Save it as UTF-8, or give its --encoding.") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is a corrupt or truncated gzip file.") from error
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    with file.copy.open("rb") as content:
        digest = file_digest(content, lambda: sha256(repr(file.partitions).encode()))
    file = replace(file, digest=digest.hexdigest())
    if is_parquet:
        reader = f"read_parquet({quote_literal(file.copy)}, hive_partitioning = false)"
        columns = {row[0]: row[1] for row in session.execute(f"DESCRIBE FROM {reader}")}
        return replace(file, columns=columns)
    if is_json:
        return _open_json(session, file, options)
    with file.copy.open(encoding="utf-8") as text:
        lines = [text.readline().rstrip("\n")[:SAMPLE_CHARACTERS] for _ in range(SAMPLE_LINES)]
    return replace(file, layout=detect_layout(lines, options)) if "".join(lines).strip() else None


def _write_utf8_copy(file: InputFile, source: IO[bytes], encoding: str) -> bool:
    """Write UTF-8 with one kind of line end, as DuckDB's strict parser needs. True for JSON."""
    try:
        decoded = io.TextIOWrapper(source, encoding, newline="")
    except LookupError:
        raise UserError(f"--encoding {encoding} is not an encoding that Python knows.") from None
    with decoded as text, file.copy.open("w", encoding="utf-8", newline="") as target:
        chunk = text.read(SAMPLE_CHARACTERS).removeprefix("\ufeff")
        is_json = JSON_START.match(chunk) is not None
        is_exported = chunk.partition("\n")[0] in EXPORT_HEADERS  # then a \r is part of an id
        while chunk:
            line_end = text.readline(MAX_LINE_BYTES)
            if len(line_end) == MAX_LINE_BYTES and not is_json:  # a JSON array may be one line
                limit = f"the limit of {MAX_LINE_BYTES:,} bytes"
                raise UserError(f"A row of {file.name} is longer than {limit}.")
            chunk += line_end
            if "\r" in chunk and not is_exported:
                chunk = chunk.replace("\r\n", "\n").replace("\r", "\n")
            target.write(chunk)
            chunk = text.read(1 << 20)
    return is_json


def _open_json(session: DuckDbSession, file: InputFile, options: FileOptions | None) -> InputFile:
    """Every key of any row is a column of JSON values, so DuckDB infers no types.

    An envelope is unwrapped, unless `options` is None or has a path or a query that names its key.
    """
    objects = f"read_json_objects({quote_literal(file.copy)}, {JSON_OPTIONS})"
    keys = session.fetch_column(f"""
        SELECT key FROM (
            SELECT unnest(keys) AS key, generate_subscripts(keys, 1) AS position
            FROM (SELECT DISTINCT json_keys(json) AS keys FROM {objects}))
        WHERE key <> '' GROUP BY key ORDER BY min(position), key LIMIT {MAX_COLUMNS + 1}""")
    payload_keys = [key for key in keys if not is_named(key, ENVELOPE_KEY)]
    if options and len(payload_keys) == 1:
        rows = f"(json -> {quote_literal('/' + payload_keys[0])})"
        is_mentioned = payload_keys[0] in re.split(r"\W", " ".join(options.to_arguments()))
        is_list = f"{rows} = '[]' OR json_type({rows}, '$[0]') = 'OBJECT'"
        if not is_mentioned and session.fetch_row(f"FROM {objects} WHERE {is_list}"):
            copy = session.generate_path()
            session.execute(f"""COPY (SELECT unnest({rows} -> '$[*]') FROM {objects})
                TO {quote_literal(copy)} (FORMAT csv, HEADER false, QUOTE '', ESCAPE '')""")
            return _open_json(session, replace(file, copy=copy), None)
    return replace(file, columns=dict.fromkeys(keys, "JSON"))


def _can_share_table(first: InputFile, file: InputFile) -> bool:
    if first.layout != file.layout or first.partitions.keys() != file.partitions.keys():
        return False
    if {*first.columns.values(), *file.columns.values()} != {"JSON"}:
        return list(first.columns.items()) == list(file.columns.items())
    # Spark and BigQuery omit null keys, so parts differ. Files that rename a standard key do not.
    keys, others = first.columns.keys(), file.columns.keys()
    is_renamed = all(any(map(has_event_role, side)) for side in (keys - others, others - keys))
    return 2 * len(keys & others) >= min(len(keys), len(others)) and not is_renamed


def _build_table(files: list[InputFile]) -> Table:
    name = files[0].name + (f" and {len(files) - 1:,} more" if files[1:] else "")
    columns = {key: column_type for file in files for key, column_type in file.columns.items()}
    layout = files[0].layout
    names = layout.names if layout else list(columns)
    types = ["VARCHAR"] * len(names) if layout else list(columns.values())
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{name} has more than the limit of {MAX_COLUMNS:,} columns.")
    paths = f"[{', '.join(quote_literal(file.copy) for file in files)}]"
    cells = [f"c{index}" for index in range(len(names))]
    row_error = "NULL::VARCHAR"
    if layout:
        quote, escape = detect_quoting([file.copy for file in files], layout.separator)
        layout = replace(layout, quote=quote, escape=escape)
        reader, row_error = _build_csv_reader(paths, cells, layout)
    elif set(types) == {"JSON"}:
        spellings = {key.lower(): key for key in names}
        if key := next((key for key in names if spellings[key.lower()] != key), None):
            raise UserError(f"{name} has the keys {key} and {spellings[key.lower()]}. Rename one.")
        schema = ", ".join(f"{quote_literal(key)}: 'JSON'" for key in names)
        reader = f"read_json({paths}, {JSON_OPTIONS}, records = true, columns = {{{schema}}})"
    else:
        reader = f"read_parquet({paths}, hive_partitioning = false)"
    reader += f" AS file({', '.join(cells)})"
    for key in files[0].partitions if ",".join(names) not in EXPORT_HEADERS else ():
        if key not in names:
            values = ", ".join(quote_literal(file.partitions[key]) for file in files)
            cells.append(f"[{values}][file_index::INT + 1] AS c{len(names)}")
            names, types = [*names, key], [*types, "VARCHAR"]
    source = f"""(SELECT {", ".join(cells)}, file_index::INT AS file_index,
        row_number() OVER () - 1 AS row_index, {row_error} AS row_error FROM {reader})"""
    return Table(name, source, names, types, files, layout)


def _build_csv_reader(paths: str, cells: list[str], layout: Layout) -> tuple[str, str]:
    """Return SQL for the reader and for `row_error`.

    An `extra` column exposes a row with too many cells. No cell equals `nullstr`, so NULL, unlike
    '', exposes a row with too few.
    """
    columns = dict.fromkeys([*cells, "extra"], "VARCHAR")
    row = f"concat({', '.join(columns)})"
    is_blank = f"{row} = ''" if layout.is_exported else f"trim({row}, ' \t') = ''"
    is_psql_footer = rf"regexp_full_match({row}, '\(\d+ rows?\)')"
    row_error = f"""CASE WHEN if(c0 > '!', false, {is_blank}) THEN 'blank'
        WHEN {cells[-1]} IS NULL OR extra <> '' THEN if({is_psql_footer}, 'blank', 'ragged') END"""
    reader = f"""read_csv({paths}, auto_detect = false, header = false, columns = {columns},
        sep = {quote_literal(layout.separator)}, quote = '{layout.quote}', new_line = '\\n',
        escape = '{layout.escape}', skip = {layout.skip_count}, null_padding = true,
        parallel = false, nullstr = chr(10), allow_quoted_nulls = false, hive_partitioning = 0)"""
    return reader, row_error
