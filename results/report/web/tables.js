// Sorting a table by a column. Cells without a number come last, whichever way it is sorted.

const UNITS = { kB: 1e3, MB: 1e6, GB: 1e9 };
const collator = new Intl.Collator("en", { numeric: true });
// As they were written, which ties keep.
const rowsOf = new Map(sortable.map((table) => [table, [...table.tBodies[0].rows]]));

function numberIn(cell) {
  const found = cell.textContent.replaceAll(",", "").match(/^(?:over |under |\w+=)?([-+]?\d[\d.]*(?:e-?\d+)?) ?([kMG]B)?/);
  return found && cell.tagName !== "TH" ? Number(found[1]) * (UNITS[found[2]] ?? 1) : NaN;
}

function compareCells(a, b, sign) {
  const x = numberIn(a), y = numberIn(b);
  if (Number.isNaN(x) && Number.isNaN(y)) return sign * collator.compare(a.textContent, b.textContent);
  return Number.isNaN(x) - Number.isNaN(y) || sign * (x - y);
}

function sortTable(table) {
  const { header, way } = view.sorts.get(table) ?? {}, rows = [...rowsOf.get(table)];
  for (const cell of table.tHead.rows[0].cells) cell.ariaSort = cell === header ? way : null;
  if (header) rows.sort((a, b) => compareCells(a.cells[header.cellIndex], b.cells[header.cellIndex], way === "ascending" ? 1 : -1));
  table.tBodies[0].append(...rows);
}

for (const table of sortable) {
  for (const header of table.tHead.rows[0].cells) {
    header.dataset.name = header.textContent;
    header.append(element("button", {}, ...header.childNodes)); // For the keyboard.
    header.onclick = () => {
      view.sorts.set(table, { header, way: header.ariaSort === "ascending" ? "descending" : "ascending" });
      sortTable(table);
      writeAddress();
    };
  }
}
