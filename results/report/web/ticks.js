// Ticks, as many as have room, and the measuring of text.

const FONT = { family: "system-ui, sans-serif", size: 12, color: "#333" };
const LINE_PIXELS = 16;
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: `${FONT.size}px ${FONT.family}` });
const widthOf = (lines) => Math.max(0, ...lines.map((line) => ruler.measureText(line).width));

// Lines of at most that many pixels, which break at a space or a bracket if they can.
function wrapped(text, pixels) {
  const words = text.split(/(?<= )|(?=\[)/).flatMap((word) => (widthOf([word]) > pixels ? [...word] : [word]));
  const lines = [""];
  for (const word of words) {
    if (lines.at(-1) && widthOf([lines.at(-1) + word.trimEnd()]) > pixels) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines.map((line) => line.trimEnd());
}

function multiplesOf(step, low, high) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.max(0, Math.floor(high / step) - first + 1) }, (_, i) => Number(((first + i) * step).toPrecision(15)) + 0);
}

// Sets of round values, from the densest.
function* candidates(scale) {
  const [low, high] = [scale.low, scale.high].map((end) => scale.value(end));
  const decades = scale.isLog ? multiplesOf(1, Math.floor(scale.low), Math.ceil(Math.min(scale.high, 308))) : [];
  const times = (multiples) => decades.flatMap((decade) => multiples.map((each) => Number(`${each}e${decade}`))).filter((value) => scale.has(value));
  if (times([1, 2, 5]).length >= 3) {
    yield* [[1, 2, 5], [1, 3]].map(times);
    for (let stride = 1; stride <= decades.length; stride++) yield times([1]).filter((value) => Math.round(Math.log10(value)) % stride === 0);
  } else {
    const unit = 10 ** Math.floor(Math.log10(high / 10 - low / 10)), isCount = scale.isFromZero && high - low > 2;
    for (const step of [1, 2, 5, 10, 20, 50, 100].map((each) => each * unit)) if (step >= 1 || !isCount) yield multiplesOf(step, low, high);
  }
}

// Each has a `position` and `lines` of text. `room(tick)` is the pixels that one takes along an axis of that length.
function ticksOf(scale, pixels, room) {
  const { names, ticks } = scale.axis, perUnit = pixels / (scale.high - scale.low);
  const tick = (value) => ({ position: scale.position(value), lines: [inWords(value, 15)] });
  const areApart = (a, b) => Math.abs(a.position - b.position) * perUnit >= (room(a) + room(b)) / 2;
  const spaced = (all) => all.reduce((kept, each) => (!kept.length || areApart(kept.at(-1), each) ? [...kept, each] : kept), []);
  if (names.length) return spaced(names.map((name, position) => ({ position, lines: wrapped(name, Math.max(perUnit - 16, 60)) })));
  if (ticks.length) return spaced(ticks.map(tick));
  const zero = scale.zero === null ? [] : [tick(0)];
  for (const values of candidates(scale)) {
    const all = values.map(tick).filter((each) => zero.every((other) => each.position > other.position && areApart(each, other)));
    if (all.length <= 9 && spaced(all).length === all.length) return [...zero, ...all];
  }
  return zero;
}
