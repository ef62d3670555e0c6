"""Runs `--sql` and `--items-sql`: a user's query over the files, which are the table `input`."""

from collections.abc import Sequence

import duckdb

from nextitem.duckdb_session import DuckDbSession, quote_identifier, quote_literal
from nextitem.errors import UserError
from nextitem.importers.context import ReadContext
from nextitem.importers.layout import list_identifiers
from nextitem.importers.tables import Table

MODIFIER_TYPES_PATH = "$.statements[0].node.modifiers[*].type"


def run_query(context: ReadContext, tables: Sequence[Table], sql: str) -> Table:
    """`input` has the files' columns as text, and then `row_index`, from 0."""
    session, selects = context.session, []
    for index, table in enumerate(tables):
        cells, aliases = [], []
        for i, name in enumerate(table.names):
            # A Parquet list or struct keeps its type, so that `unnest` and dots work on it.
            is_native = table.is_nested(i) and table.types[i] != "JSON"
            cells.append(f"{f'c{i}' if is_native else table.build_text_sql(i)} AS c{i}")
            aliases.append(f"c{i} AS {quote_identifier(name)}")
        session.execute(f"""CREATE TABLE input_{index} AS SELECT {", ".join(cells)},
            file_index, row_index, row_error AS skip_reason FROM {table.source}""")
        table.check_rows(session, f"input_{index}")
        selects.append(f"""FROM (SELECT {", ".join(aliases)}, [{index}, file_index] AS _file,
            row_index AS _row FROM input_{index} WHERE skip_reason IS NULL)""")
    session.execute(f"""CREATE VIEW input_rows AS {" UNION ALL BY NAME ".join(selects)};
        CREATE TABLE input AS SELECT * EXCLUDE (_file, _row),
            row_number() OVER (ORDER BY _file, _row) - 1 AS row_index
        FROM input_rows ORDER BY _file, _row""")
    input_names = [row[0] for row in session.execute("DESCRIBE input")]
    try:
        statements = session.connection.extract_statements(sql)
        if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
            raise UserError("The query must be one SELECT statement.")
        names, types, *_ = zip(*session.execute(f"DESCRIBE {statements[0].query}"), strict=True)
        session.execute(f"CREATE TABLE result AS {statements[0].query}")
    except duckdb.Error as error:
        listing = ", ".join(map(quote_identifier, input_names))
        raise UserError(f"The query failed. {error}\nThe columns of input: {listing}") from error
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"The query's result has two columns named {repeated[0]}.")
    source = f"""(SELECT *, 0 AS file_index, row_number() OVER () - 1 AS row_index, NULL::VARCHAR
        AS row_error FROM result AS result({", ".join(f"c{i}" for i in range(len(names)))}))"""
    mentioned = {name.lower() for name in (*list_identifiers(sql), *names, "row_index")}
    unread = ", ".join(name for name in input_names if name.lower() not in mentioned) or "none"
    context.summary.notes.append(f"columns that the query leaves unread: {unread}")
    return Table("the query's result", source, list(names), list(types))


def has_order_by(session: DuckDbSession, sql: str) -> bool:
    query = f"SELECT json_serialize_sql({quote_literal(sql)}) ->> '{MODIFIER_TYPES_PATH}'"
    return "ORDER_MODIFIER" in session.fetch_row(query)[0]


def has_overlapping_files(session: DuckDbSession) -> bool:
    """Whether two of the files that `run_query` read have an identical row."""
    query = "SELECT * EXCLUDE (_file, _row), min(_file) FROM input_rows GROUP BY ALL"
    return bool(session.fetch_row(f"{query} HAVING min(_file) <> max(_file)"))
