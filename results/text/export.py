"""Writing the tables out. Rows are streamed, so memory doesn't grow with the curves."""

import csv
import json
from collections.abc import Collection
from typing import Any, TextIO

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.analysis.tables import COLUMNS, ROWS
from psgd_bench.results.formatting import Cell, markdown, markdown_table, spreadsheet
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.text.latex_tables import write_latex
from psgd_bench.results.text.overviews import overviews
from psgd_bench.results.text.pivot import pivot_table
from psgd_bench.results.text.ranking import Ranking, rankings


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return spreadsheet(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _write_csv(study: Study, table: str, out: TextIO) -> None:
    writer, columns = csv.writer(out, lineterminator="\n"), COLUMNS[table]
    writer.writerow(columns)
    writer.writerows([_csv_cell(row[column]) for column in columns] for row in ROWS[table](study))


def _write_json(study: Study, table: str, out: TextIO) -> None:
    encode, separator = json.JSONEncoder(allow_nan=False).encode, "\n"
    out.write("[")
    for row in ROWS[table](study):
        out.write(separator + encode(row))
        separator = ",\n"
    out.write("\n]\n")


def _write_markdown(tables: list[Ranking], out: TextIO, bold: Collection[Cell]) -> None:
    for table in tables:
        out.write(f"### {markdown(table.problem)}\n\n{markdown(table.caption)}\n\n")
        out.write(markdown_table(table.header, table.rows, bold) + "\n\n")
        out.write("".join(f"- Warning: {markdown(line)}\n" for line in table.warnings) + "\n" * bool(table.warnings))


def export(study: Study, table: str, format: str, out: TextIO, pivot: bool = False) -> None:
    is_data, write = format in ("csv", "json"), _write_markdown if format == "markdown" else write_latex
    if pivot and (is_data or table != "summary"):
        raise StoreError(
            "--pivot makes a table for a paper; use it with --table summary and --format latex or markdown"
        )
    if is_data:
        (_write_csv if format == "csv" else _write_json)(study, table, out)
    elif table != "summary":
        raise StoreError(f"only the summary exports as {format}; use csv or json for {table}")
    elif pivot:
        scores, bold = pivot_table(study)
        write([scores], out, bold)
    else:
        write(rankings(study) + overviews(study), out, ())
