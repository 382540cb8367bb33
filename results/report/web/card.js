// The card that describes a point. It follows the pointer until a click pins it.

const card = document.getElementById("card");
const isPinned = () => card.classList.contains("pinned");

function closeCard() {
  card.hidden = true;
  card.classList.remove("pinned");
}

function described({ who, lines, command }, pin) {
  const parts = lines.map((line) => element("p", {}, line));
  if (who !== undefined) parts.unshift(element("b", {}, ...named(who)));
  if (command && pin) parts.push(copyable(command));
  return element("div", { className: "point" }, ...parts);
}

// Each of the points that lie there has `lines`, and may have `who` and `command`. The place is in the window's pixels.
function showCard(points, x, y, pin = false) {
  if (isPinned() && !pin) return;
  const parts = (pin ? points : points.slice(0, 1)).map((point) => described(point, pin));
  const offer = points.length > 1 ? `all ${points.length} that lie here` : points[0].command && "the command that replays it";
  if (pin) parts.push(element("button", { onclick: closeCard }, "Close"));
  else if (offer) parts.push(element("p", { className: "aside" }, `Click for ${offer}.`));
  card.replaceChildren(...parts);
  card.classList.toggle("pinned", pin);
  card.hidden = false;
  const gap = 14, edge = 8, { offsetWidth: width, offsetHeight: height } = card;
  const left = x + gap + width < innerWidth - edge ? x + gap : x - gap - width;
  const top = y + gap + height < innerHeight - edge ? y + gap : y - gap - height;
  card.style.left = `${scrollX + Math.max(edge, left)}px`;
  card.style.top = `${scrollY + Math.max(edge, top)}px`;
}

addEventListener("keydown", ({ key }) => key === "Escape" && closeCard());
addEventListener("pointerdown", ({ target }) => card.contains(target) || closeCard(), true);
// A phone can't point at a title.
addEventListener("click", ({ target, clientX, clientY }) => {
  if (target.matches(".matrix td[title]")) showCard([{ lines: [target.title] }], clientX, clientY, true);
});
addEventListener("scroll", () => {
  const { top, height } = card.getBoundingClientRect(), middle = top + height / 2;
  if (isPinned() && (middle < 0 || middle > innerHeight)) closeCard();
});
