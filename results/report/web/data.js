// The page's numbers. All are unpacked at the start, since printing can't wait for them.

const SPECIAL = { inf: Infinity, "-inf": -Infinity };

async function unpacked(script) {
  const text = atob(script.textContent), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const figureNodes = [...document.querySelectorAll("figure")];
const scripts = [document.getElementById("data"), ...figureNodes.map((node) => node.querySelector("script"))];
// A menu is one figure's drawings, as page_data.py writes them.
const [{ contestants, looks, symbols, rules }, ...menus] = await Promise.all(scripts.map(unpacked));

// One of a menu's arrays, which is text until it is first drawn.
function numbers({ arrays }, index) {
  if (typeof arrays[index] === "string") arrays[index] = arrays[index].split(",").filter(Boolean).map((text) => SPECIAL[text] ?? Number(text));
  return arrays[index];
}

// Strings become text nodes, so that a label can never be markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function named(who) {
  const swatch = document.querySelector(".swatch").cloneNode(true);
  swatch.firstChild.setAttribute("href", `#style-${who}`);
  return [swatch, contestants[who].label];
}

function inWords(value, digits = 7) {
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  if (size && (size < 1e-4 || size >= 1e6)) return rounded.toExponential().replace("e+", "e");
  return size >= 1000 && Number.isInteger(rounded) ? rounded.toLocaleString("en") : String(rounded);
}

// A command, with a button that copies it.
function copyable(command) {
  const code = element("code", {}, command);
  async function copy({ target }) {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      target.textContent = "Copied";
    } catch {
      target.textContent = "Selected: now copy it";
    }
  }
  const where = element("span", { className: "aside" }, " Run it in the folder of this report.");
  return element("div", { className: "command" }, code, element("button", { onclick: copy }, "Copy"), where);
}
