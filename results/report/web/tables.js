// Sorting a table by a column. Cells without a number come last, whichever way it is sorted.

const UNITS = { kB: 1e3, MB: 1e6, GB: 1e9 };
const collator = new Intl.Collator("en", { numeric: true });

function numberIn(cell) {
  const found = cell.textContent.replaceAll(",", "").match(/^(?:over |under |\w+=)?(-?\d[\d.]*(?:e-?\d+)?) ?([kMG]B)?/);
  return found ? Number(found[1]) * (UNITS[found[2]] ?? 1) : NaN;
}

function sortBy(header, rows) {
  const way = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", way > 0 ? "ascending" : "descending");
  const cells = rows.map((row) => row.cells[header.cellIndex]);
  const numbers = new Map(cells.map((cell) => [cell, cell.tagName === "TH" ? NaN : numberIn(cell)]));
  cells.sort((a, b) => {
    const x = numbers.get(a), y = numbers.get(b);
    if (Number.isNaN(x) && Number.isNaN(y)) return way * collator.compare(a.textContent, b.textContent);
    return Number.isNaN(x) - Number.isNaN(y) || way * (x - y);
  });
  header.closest("table").tBodies[0].append(...cells.map((cell) => cell.parentNode));
}

for (const table of document.querySelectorAll("table.sortable")) {
  const rows = [...table.tBodies[0].rows]; // Ties keep this order.
  for (const header of table.tHead.rows[0].cells) {
    header.append(element("button", {}, ...header.childNodes)); // For the keyboard.
    header.onclick = () => sortBy(header, rows);
  }
}
