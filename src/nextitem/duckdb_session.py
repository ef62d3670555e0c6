"""A private DuckDB database that spills to a scratch directory to stay within a memory limit."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any
from uuid import uuid4

import duckdb
import orjson

from nextitem.errors import UserError
from nextitem.scratch import create_scratch_directory

MEMORY_LIMIT = "512MB"
MAX_THREADS = 4  # each thread reserves a share of the memory limit
ROWS_PER_SPOOL_LINE = 2048
SPOOL_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE


@dataclass(frozen=True)
class DuckDbSession:
    connection: duckdb.DuckDBPyConnection
    directory: Path
    executor: ThreadPoolExecutor  # a query on the main thread may ignore SIGINT until it ends

    def execute(self, sql: str) -> list[tuple[Any, ...]]:
        """Run one or more statements, and return the rows of the last."""
        rows: list[tuple[Any, ...]] = []
        for statement in self.connection.extract_statements(sql):
            rows = self.executor.submit(self._execute_statement, statement).result()
        return rows

    def _execute_statement(self, statement: duckdb.Statement) -> list[tuple[Any, ...]]:
        # Some buffers cannot spill: each thread holds several that fit the longest row.
        for setting in (f"memory_limit = '{MEMORY_LIMIT}'", "threads = 1"):
            try:
                return self.connection.execute(statement).fetchall()
            except duckdb.OutOfMemoryException:
                self.connection.execute(f"SET {setting}")
        return self.connection.execute(statement).fetchall()

    def fetch_column(self, sql: str) -> list[Any]:
        return [value for (value,) in self.execute(sql)]

    def fetch_row(self, sql: str) -> tuple[Any, ...]:
        """Return the first row, or an empty tuple if there is none."""
        return next(iter(self.execute(f"{sql} LIMIT 1")), ())

    def fetch_arrays(self, sql: str) -> dict[str, Any]:
        """Return each column as a NumPy array, which is masked if the column has NULLs."""
        return self.executor.submit(lambda: self.connection.execute(sql).fetchnumpy()).result()

    def iterate_rows(self, sql: str, batch_size: int = 1024) -> Iterator[tuple[Any, ...]]:
        """Stream a result. The next statement on this session discards the unread rows."""
        result = self.executor.submit(self.connection.execute, sql).result()
        while rows := self.executor.submit(result.fetchmany, batch_size).result():
            yield from rows

    def load_rows(self, rows: Iterable[Sequence[Any]], types: Mapping[str, str]) -> str:
        """Return a relation of `rows`. `types` has each column's name and SQL type."""
        with self.open_spool(types) as (relation, write_columns):
            for batch in batched(rows, ROWS_PER_SPOOL_LINE, strict=False):
                write_columns(list(zip(*batch, strict=True)))
        return relation

    @contextmanager
    def open_spool(self, types: Mapping[str, str]) -> Iterator[tuple[str, Callable[[Any], None]]]:
        """Yield a relation, and a function that appends to it a list or an array for each column.

        JSON is the fastest route from Python lists into DuckDB without pandas or Arrow.
        """

        def write_columns(columns: Sequence[Any]) -> None:
            (row_count,) = set(map(len, columns))
            for start in range(0, row_count, ROWS_PER_SPOOL_LINE):
                slices = (column[start : start + ROWS_PER_SPOOL_LINE] for column in columns)
                line = dict(zip(types, slices, strict=True))
                # `default` converts object arrays and strided arrays.
                spool.write(orjson.dumps(line, lambda array: array.tolist(), SPOOL_OPTIONS))

        path, lists = self.generate_path(), {name: f"{types[name]}[]" for name in types}
        reader = f"read_ndjson({quote_literal(path)}, columns = {lists})"
        with path.open("wb") as spool:
            yield f"(SELECT unnest(COLUMNS(*)) FROM {reader})", write_columns

    def generate_path(self) -> Path:
        """Return an unused file path in the scratch directory."""
        return self.directory / uuid4().hex


@contextmanager
def open_session(time_zone: str = "UTC") -> Iterator[DuckDbSession]:
    """`time_zone` applies to the times that state none."""
    with create_scratch_directory() as directory:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": f"{directory}/spill",
        }
        with duckdb.connect(config=config) as connection, ThreadPoolExecutor(1) as executor:
            session = DuckDbSession(connection, directory, executor)
            (thread_count,) = session.fetch_row("SELECT current_setting('threads')")
            session.execute(f"""SET threads = {min(thread_count, MAX_THREADS)};
                SET TimeZone = 'UTC'; SET enable_progress_bar = false""")
            _set_time_zone(session, time_zone)
            try:
                yield session
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                hint = f"Check the free disk space in {directory.parent}."
                raise UserError(f"{summarize_error(error)} {hint}") from error
            finally:
                connection.interrupt()  # otherwise closing waits for the running query


def _set_time_zone(session: DuckDbSession, zone: str) -> None:
    """Only names are accepted: DuckDB reads UTC+05:30 as five hours, and BST as Bangladesh."""
    if zone.upper() in ("UTC", "GMT"):
        return
    names = session.fetch_column(
        f"SELECT name FROM pg_timezone_names() WHERE lower(name) = {quote_literal(zone.lower())}"
    )
    if not names or ("/" not in names[0] and names[0].isupper()):
        raise UserError(
            f"--timezone {zone} is not the name of a zone, such as Europe/London or Asia/Kolkata. "
            "Abbreviations are ambiguous, and offsets change in summer."
        )
    session.execute(f"SET TimeZone = {quote_literal(names[0])}")


def quote_literal(value: object) -> str:
    return "'" + str(value).replace("'", "''").replace("\0", "\ufffd") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def build_in_condition(expression: str, values: Iterable[str]) -> str:
    """Return SQL that tests whether `expression` equals one of `values`."""
    literals = ", ".join(map(quote_literal, values))
    return f"{expression} IN ({literals})" if literals else "false"


def summarize_error(error: Exception) -> str:
    """Return the first line of a DuckDB error as a sentence."""
    return str(error).partition("\n")[0].split("Error: ", 1)[-1].rstrip(". ") + "."
