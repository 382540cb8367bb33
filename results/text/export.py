"""Writing the tables out. Rows are streamed, so memory doesn't grow with the curves."""

import csv
import json
from typing import Any, TextIO

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.analysis.tables import COLUMNS, ROWS
from psgd_bench.results.formatting import latex, markdown, markdown_table, spreadsheet
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.text.overviews import overviews
from psgd_bench.results.text.ranking import rankings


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


def _write_markdown(study: Study, out: TextIO) -> None:
    for table in rankings(study) + overviews(study):
        out.write(f"### {markdown(table.problem)}\n\n{markdown(table.caption)}\n\n")
        out.write(markdown_table(table.header, table.rows) + "\n\n")
        out.write("".join(f"- Warning: {markdown(line)}\n" for line in table.warnings) + "\n" * bool(table.warnings))


def _write_latex(study: Study, out: TextIO) -> None:
    out.write("% Needs \\usepackage{booktabs}\n")
    for table in rankings(study) + overviews(study):
        alignment = "".join("l" if i in table.text_columns else "r" for i in range(len(table.header)))
        header, *rows = (" & ".join(map(latex, row)) + r" \\" for row in [table.header, *table.rows])
        caption = " ".join([f"{table.problem}. {table.caption}", *(f"Warning: {line}." for line in table.warnings)])
        lines = [r"\begin{table}", r"\centering\footnotesize", rf"\caption{{{latex(caption)}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        out.write("\n".join([*lines, r"\end{tabular}", r"\end{table}", "", ""]))


def export(study: Study, table: str, format: str, out: TextIO, pivot: bool = False) -> None:
    if format in ("csv", "json"):
        (_write_csv if format == "csv" else _write_json)(study, table, out)
    elif table == "summary":
        (_write_markdown if format == "markdown" else _write_latex)(study, out)
    else:
        raise StoreError(f"only the summary exports as {format}; use csv or json for {table}")
