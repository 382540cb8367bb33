// The page's numbers. Nothing here waits, since a browser may print the page as soon as it has loaded.

const SPECIAL = { inf: Infinity, "-inf": -Infinity };
const { contestants, looks, symbols, rules } = JSON.parse(document.getElementById("data").textContent);
const figureNodes = [...document.querySelectorAll("figure")];
// A menu is one figure's drawings, as page_data.py writes them.
const menus = figureNodes.map((node) => JSON.parse(node.querySelector("script").textContent));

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
