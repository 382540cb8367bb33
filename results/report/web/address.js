// What the reader has chosen to see. It stands after the # of the address, by names, which outlast a new report.

const form = document.querySelector("#controls form");
const sortable = [...document.querySelectorAll("table.sortable")];
const optionsOf = (name) => [...form.elements[name].options].map((option) => option.value);

// `figures` has a state for each menu, and `sorts` a column and a direction for each table that was sorted.
function defaultView() {
  const figures = new Map(menus.map((menu) => [menu.name, { choice: 0, zoom: {}, isWhole: false }]));
  return { hidden: new Set(), across: "steps", scale: "automatic", seeds: false, at: null, figures, sorts: new Map() };
}

let view = defaultView();

function* addressEntries() {
  const usual = defaultView();
  for (const who of view.hidden) yield ["hide", contestants[who].label];
  for (const name of ["across", "scale", "seeds", "at"]) if (view[name] !== usual[name]) yield [name, view[name]];
  for (const { name, choices } of menus) {
    const { choice, zoom, isWhole } = view.figures.get(name);
    if (choice) yield [`show.${name}`, choices[choice].name];
    if (isWhole) yield [`outliers.${name}`, true];
    for (const axis in zoom) yield [`${axis}.${name}`, `${zoom[axis].join("~")}~`];
  }
  for (const [table, { header, way }] of view.sorts) yield [`${way}.${table.dataset.name}`, header.dataset.name];
}

function writeAddress() {
  const hash = String(new URLSearchParams([...addressEntries()]));
  history.replaceState(null, "", hash ? `#${hash}` : location.href.split("#")[0]);
}

function known(found) {
  if (found === undefined || found === null || found === false || found === -1) throw new RangeError("not in this report");
  return found;
}

// The closing ~ tells a whole number from one that was cut short.
function parsedZoom(text) {
  const ends = known(text.match(/^([^~]+)~([^~]+)~$/)).slice(1).map(Number);
  return known(ends.every(Number.isFinite) && ends[0] < ends[1] && ends);
}

function readEntry(into, key, value) {
  const [, what, name] = known(key.match(/^([a-z]+)(?:\.(.+))?$/s));
  if (!name) {
    if (what === "hide") into.hidden.add(known(contestants.findIndex((each) => each.is_shown && each.label === value)));
    else if (what === "seeds") into.seeds = known(value === "true");
    else if (what === "at") into.at = known(document.getElementById(value)).id;
    else into[what] = known(["across", "scale"].includes(what) && optionsOf(what).includes(value) && value);
  } else if (what === "ascending" || what === "descending") {
    const table = known(sortable.find((each) => each.dataset.name === name));
    into.sorts.set(table, { header: known([...table.tHead.rows[0].cells].find((cell) => cell.dataset.name === value)), way: what });
  } else {
    const { choices } = known(menus.find((menu) => menu.name === name)), state = into.figures.get(name);
    if (what === "show") state.choice = known(choices.findIndex((choice) => choice.name === value));
    else if (what === "outliers") state.isWhole = known(value === "true");
    else state.zoom[known(["x", "y"].includes(what) && what)] = parsedZoom(value);
  }
}

// Half a view could mislead, so an address with anything wrong in it gives the default. Returns whether it was right.
function readAddress() {
  const hash = location.hash.slice(1), wanted = defaultView();
  view = defaultView();
  try {
    for (const entry of hash && !hash.includes("=") ? [["at", hash]] : new URLSearchParams(hash)) readEntry(wanted, ...entry);
  } catch (error) {
    if (error instanceof RangeError) return false;
    throw error;
  }
  view = wanted;
  return true;
}
