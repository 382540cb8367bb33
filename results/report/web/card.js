// The card that describes a point. It follows the pointer until a click pins it.

const card = document.getElementById("card");
const isPinned = () => card.classList.contains("pinned");

function closeCard() {
  card.hidden = true;
  card.classList.remove("pinned");
}

async function copyCommand({ target }) {
  getSelection().selectAllChildren(card.querySelector("code"));
  try {
    await navigator.clipboard.writeText(card.querySelector("code").textContent);
    target.textContent = "Copied";
  } catch {
    target.textContent = "Selected: now copy it";
  }
}

// `about` has `lines`, and may have `who` and `command`. The place is in the window's pixels.
function showCard(about, x, y, pin = false) {
  if (isPinned() && !pin) return;
  const parts = about.lines.filter(Boolean).map((line) => element("p", {}, line));
  if (about.who !== undefined) parts.unshift(element("b", {}, swatch(about.who), contestants[about.who].label));
  if (about.command) parts.push(element("code", {}, about.command));
  if (about.command && pin) parts.push(element("button", { onclick: copyCommand }, "Copy"), " ");
  if (about.command && !pin) parts.push(element("p", { className: "aside" }, "Click to keep this open."));
  if (pin) parts.push(element("button", { onclick: closeCard }, "Close"));
  card.replaceChildren(...parts);
  card.classList.toggle("pinned", pin);
  card.hidden = false;
  const gap = 14, edge = 8, { offsetWidth: width, offsetHeight: height } = card;
  const left = x + gap + width < innerWidth - edge ? x + gap : x - gap - width;
  const top = y + gap + height < innerHeight - edge ? y + gap : y - gap - height;
  card.style.left = `${scrollX + Math.max(edge, left)}px`;
  card.style.top = `${scrollY + Math.max(edge, top)}px`;
}

function aboutTrial(entry, trial, setting, ...lines) {
  const ending = trial.status === "ok" ? "" : `, ${trial.status}`;
  const settings = setting || "Nothing was tuned.";
  const command = entry.command.join(trial.id);
  return { who: entry.who, command, lines: [...lines, `Seed ${trial.seed}${ending}`, trial.error, settings] };
}

addEventListener("keydown", ({ key }) => key === "Escape" && closeCard());
addEventListener("pointerdown", ({ target }) => card.contains(target) || closeCard(), true);
// A phone can't point at a title.
addEventListener("click", ({ target, clientX, clientY }) => {
  if (target.matches(".matrix td[title]")) showCard({ lines: [target.title] }, clientX, clientY, true);
});
new IntersectionObserver(([{ intersectionRatio }]) => intersectionRatio < 0.5 && isPinned() && closeCard(), { threshold: 0.5 }).observe(card);
