// The page's numbers, and what the reader has chosen to see of them.

const SPECIAL = { inf: Infinity, "-inf": -Infinity };

function revived(key, value) {
  if (typeof value?.numbers !== "string") return value;
  return value.numbers ? value.numbers.split(",").map((text) => SPECIAL[text] ?? Number(text)) : [];
}

async function unpacked(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return JSON.parse(await new Response(stream).text(), revived);
}

const { contestants, profiles } = await unpacked(document.getElementById("data"));
const view = { hidden: new Set(), axis: "steps", scale: "automatic", seeds: false };

function visible(items) {
  return items.filter((item) => !view.hidden.has(item.who));
}

// Strings become text nodes, so that a label can never be markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(who) {
  return document.querySelector(`[data-points-at="${who}"] .swatch`).cloneNode(true);
}

function inWords(value, digits = 7) {
  return Number.isFinite(value) ? String(Number(value.toPrecision(digits))) : "none";
}
