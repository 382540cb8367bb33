// The controls that act on every figure. A figure is drawn only while it is near the window, which keeps a large page quick.

const PRINTED_WIDTH = 660; // It fits both A4 and Letter.
const controls = document.getElementById("controls");
const boxes = [...form.querySelectorAll("[name=who]")];
const [hiding, pointing] = [0, 1].map(() => document.head.appendChild(element("style")));
const charts = new Map(figureNodes.map((node, i) => [node, new Chart(node, menus[i])])), near = new Set();

function refresh(node) {
  if (charts.get(node).isStale) charts.get(node).draw();
}

function redraw() {
  for (const chart of charts.values()) chart.isStale = true;
  near.forEach(refresh);
}

function showView() {
  const { across, scale, seeds } = form.elements;
  [across.value, scale.value, seeds.checked] = [view.across, view.scale, view.seeds];
  for (const box of boxes) box.checked = !view.hidden.has(Number(box.value));
  for (const heading of form.querySelectorAll("[name=sweep]")) {
    const ticks = [...heading.closest(".sweep").querySelectorAll("[name=who]")].map((box) => box.checked);
    heading.checked = ticks.every(Boolean);
    heading.indeterminate = ticks.some(Boolean) && !heading.checked;
  }
  hiding.textContent = [...view.hidden].map((who) => `[data-who="${who}"] { display: none !important; }`).join("\n");
  pointing.textContent = "";
  const notice = document.getElementById("hiding");
  notice.hidden = !view.hidden.size;
  notice.textContent = `This view hides ${view.hidden.size} of the ${boxes.length} contestants. The answer, ranks and verdicts are those of all.`;
  closeCard();
  redraw();
}

function readControls() {
  const { across, scale, seeds } = form.elements;
  // A zoom holds for as long as the axes mean the same.
  for (const { name, choices } of menus) if (across.value !== view.across && choices[0].by_cost.steps) view.figures.get(name).zoom = {};
  const hidden = new Set(boxes.filter((box) => !box.checked).map((box) => Number(box.value)));
  Object.assign(view, { hidden, across: across.value, scale: scale.value, seeds: seeds.checked });
  writeAddress();
  showView();
}

function tick(some, checked) {
  for (const box of some) box.checked = checked;
  readControls();
}

// The figures above the place are drawn first, or their growing would move it.
function scrollToPlace() {
  const place = document.getElementById(view.at);
  if (!place) return scrollTo(0, 0);
  place.scrollIntoView();
  for (const node of figureNodes) if (Math.abs(node.getBoundingClientRect().top) < 2 * innerHeight) refresh(node);
  place.scrollIntoView();
}

function openAddress(shouldScroll) {
  document.getElementById("outdated").hidden = readAddress();
  sortable.forEach(sortTable);
  showView();
  if (shouldScroll) scrollToPlace();
}

form.addEventListener("change", ({ target }) => {
  if (target.name === "sweep") tick(target.closest(".sweep").querySelectorAll("[name=who]"), target.checked);
  else readControls();
});
form.elements.all.onclick = () => tick(boxes, true);
form.elements.none.onclick = () => tick(boxes, false);

// Pointing at a contestant fades the others. Plotly makes a class of each trace's uid.
form.addEventListener("pointerover", ({ target, pointerType }) => {
  const who = target.closest("[data-points-at]")?.dataset.pointsAt;
  const fades = who && pointerType === "mouse" && !view.hidden.has(Number(who));
  pointing.textContent = fades ? `.scatterlayer .trace[class*=tracew]:not([class*="tracew${who}x"]) { opacity: .08 !important; }` : "";
});
form.addEventListener("pointerleave", () => (pointing.textContent = ""));

// On a phone the panel covers the page, so going anywhere else closes it.
const isWide = matchMedia("screen and (min-width: 1000px)");
const restPanel = () => (controls.open = isWide.matches);
isWide.onchange = restPanel;
document.querySelector("main").addEventListener("pointerdown", restPanel);

// A link within the page would otherwise replace the view in the address.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.onclick = (event) => {
    event.preventDefault();
    history.pushState(null, "", location.href);
    view.at = link.hash.slice(1);
    writeAddress();
    restPanel();
    scrollToPlace();
  };
}

let width = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== width) redraw(); // A phone changes the height as it scrolls.
  width = innerWidth;
});

// Paper can't scroll or unfold, so a wide table shrinks, and what is folded opens.
let unfolded = [];
addEventListener("beforeprint", () => {
  for (const chart of charts.values()) chart.draw(PRINTED_WIDTH);
  unfolded = [...document.querySelectorAll("section > details:not([open])")];
  for (const details of unfolded) details.open = true;
  document.body.style.setProperty("--printed-width", `${PRINTED_WIDTH}px`);
  document.body.classList.add("printing");
  for (const table of document.querySelectorAll("table")) table.style.zoom = Math.min(1, PRINTED_WIDTH / table.offsetWidth);
});
addEventListener("afterprint", () => {
  for (const details of unfolded) details.open = false;
  document.body.classList.remove("printing");
  for (const table of document.querySelectorAll("table")) table.style.zoom = "";
  redraw();
});

const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) near[isIntersecting ? "add" : "delete"](target);
  near.forEach(refresh);
}, { rootMargin: "300px" });
figureNodes.forEach((node) => watcher.observe(node));
addEventListener("hashchange", () => openAddress(true));
restPanel();
// After a reload, the browser knows the place better.
openAddress(Boolean(location.hash) && performance.getEntriesByType("navigation")[0]?.type !== "reload");
