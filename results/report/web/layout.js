// A drawing of drawings/model.py in Plotly's words, for the contestants and the scale that the reader has chosen.

const AXIS = { type: "linear", gridcolor: "#ececec", zeroline: false, showline: true, linecolor: "#888", tickangle: 0, autorange: false };
const LINE_WIDTH = 2, MARKER_SIZE = 6.5, ROW_PIXELS = 20, PLOT_HEIGHT = 320;
const ALL_MARKED = 12; // A longer line has about five markers.

// Plotly reads a few HTML tags in its text.
function literal(lines) {
  return lines.map((line) => line.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;")).join("<br>");
}

const isChosen = (who) => contestants[who].is_shown && !view.hidden.has(who);

function isVisible(drawing, who) {
  const owners = drawing.shown_with[who] ?? [who];
  return !owners.length || owners.some(isChosen);
}

// As Drawing.drawn does. The rows of hidden contestants close up.
function chosenPart(menu, drawing) {
  let traces = drawing.traces.filter(({ who, mark }) => isVisible(drawing, who) && (view.seeds || mark !== "seed"));
  const count = (mark) => traces.filter((trace) => trace.mark === mark).length;
  if (count("seed") || count("band") > rules.most_bands) traces = traces.filter(({ mark }) => mark !== "band");
  traces = traces.map((trace) => ({ ...trace, x: numbers(menu, trace.x), y: numbers(menu, trace.y) }));
  if (!drawing.rows.length) return { ...drawing, traces };
  const rows = [...drawing.rows.keys()].filter((row) => isVisible(drawing, drawing.rows[row]));
  for (const trace of traces) trace.y = trace.y.map((y) => y + rows.indexOf(Math.round(y)) - Math.round(y));
  return { ...drawing, traces, y: { ...drawing.y, names: rows.map((row) => drawing.y.names[row]) } };
}

// A zoom across alone fits the height to what is left, with the lines that lead into it.
function scalesOf(part, { zoom, isWhole }) {
  const x = new Scale(part.x, part.traces.map((trace) => trace.x), isWhole).zoom(zoom.x);
  const isInView = ({ x: own, mark }, i) => {
    const [from, to] = extent([own[i], ...(looks[mark].is_kept ? [] : [own[i - 1] ?? own[i], own[i + 1] ?? own[i]])]);
    return !(x.position(to) < x.low || x.position(from) > x.high);
  };
  const heights = part.traces.map((trace) => (zoom.x ? trace.y.filter((_, i) => isInView(trace, i)) : trace.y));
  return { x, y: new Scale(part.y, heights, isWhole).zoom(part.y.names.length ? null : zoom.y) };
}

const crossesOf = ({ x, y, mark }, scales) => x.map((_, i) => looks[mark].is_kept && looks[mark].symbol === "own" && (scales.x.isOff(x[i]) || scales.y.isOff(y[i])));

function styled(who, look) {
  const { colour, dashes, symbol } = contestants[who], color = look.colour ?? colour;
  const dash = dashes.length && !look.is_solid ? dashes.map((length) => `${length}px`).join(",") : "solid";
  return {
    mode: look.symbol ? (look.width ? "lines+markers" : "markers") : "lines",
    opacity: look.opacity,
    line: { color, dash, width: LINE_WIDTH * look.width, shape: look.is_stepped ? "hv" : "linear" },
    marker: { color, symbol: symbols[look.symbol] ?? symbol, size: MARKER_SIZE * look.size, line: { color, width: look.symbol === "own" ? 0 : 2 } },
    ...(look.is_filled && { fill: "toself", fillcolor: color }),
  };
}

function plotted(trace, scales, order) {
  const look = looks[trace.mark], own = styled(trace.who, look), crosses = crossesOf(trace, scales);
  if (look.width && trace.x.length > ALL_MARKED) own.marker.maxdisplayed = 5 + (trace.who % 3);
  if (crosses.includes(true)) {
    own.marker.symbol = crosses.map((isCross) => (isCross ? symbols.x : own.marker.symbol));
    own.marker.line.width = crosses.map((isCross) => (isCross ? 2 : 0));
  }
  const [x, y] = ["x", "y"].map((axis) => trace[axis].map((value) => scales[axis].placed(value, look.is_kept)));
  return { ...own, x, y, uid: `w${trace.who}x${order}`, meta: trace.mark, showlegend: false };
}

// The lines across the values that are on the chart.
function* levels(part, scales) {
  const [own, other] = part.y.names.length ? ["x", "y"] : ["y", "x"];
  for (const [meta, dash] of [["level", "solid"], ["target", "dot"]]) {
    if (part[meta] === null || !scales[own].has(part[meta])) continue;
    const ends = { [own]: Array(2).fill(scales[own].position(part[meta])), [other]: [scales[other].low, scales[other].high] };
    yield { ...ends, uid: meta, meta, mode: "lines", line: { color: "#555", width: 1, dash }, showlegend: false };
  }
}

function axisOf(scale, ticks, title) {
  const ticktext = ticks.map((tick) => literal(tick.lines));
  return { ...AXIS, range: [scale.low, scale.high], tickvals: ticks.map((tick) => tick.position), ticktext, title: { text: literal(title), font: FONT, standoff: 6 } };
}

// The margins are measured here: Plotly's own measuring would end after a printer has taken the page.
function layoutOf(part, scales, width) {
  const rows = part.y.names.map((name, position) => ({ position, lines: wrapped(name, 0.42 * width) }));
  const tallest = (ticks) => Math.max(1, ...ticks.map((tick) => tick.lines.length));
  const height = rows.length ? Math.max(rows.length, 2) * (ROW_PIXELS + LINE_PIXELS * (tallest(rows) - 1)) + 50 : PLOT_HEIGHT;
  const yTicks = rows.length ? rows : ticksOf(scales.y, height, () => 2 * LINE_PIXELS), yTitle = part.y.title ? wrapped(part.y.title, height) : [];
  const left = widthOf(yTicks.flatMap((tick) => tick.lines)) + 12 + 20 * yTitle.length, right = 24;
  const xTicks = ticksOf(scales.x, width - left - right, (tick) => widthOf(tick.lines) + 14), xTitle = wrapped(part.x.title, width - left - right);
  const margin = { l: left, r: right, t: 8, b: 18 + LINE_PIXELS * (tallest(xTicks) + xTitle.length) };
  const yaxis = { ...axisOf(scales.y, yTicks, yTitle), ...(rows.length && { range: [scales.y.high, scales.y.low], fixedrange: true }) };
  return { width, height: height + margin.t + margin.b, margin, font: FONT, xaxis: axisOf(scales.x, xTicks, xTitle), yaxis };
}

function captionOf(part, scales, data) {
  const marks = new Set(data.map((trace) => trace.meta));
  if (part.traces.some((trace) => crossesOf(trace, scales).includes(true))) marks.add("off");
  const words = part.key.filter(([mark]) => !mark || marks.has(mark)).map(([, text]) => text);
  const refused = view.scale.startsWith("log") && Object.values(scales).some((scale) => scale.axis.role === "value" && !scale.isLog);
  return [`${words.join("; ")}.`, part.remark, refused && "The scale is linear, as some values are negative."].filter(Boolean).join(" ");
}

// The leaders come first in a drawing, and lie on top. `traces` and `data` have the same order.
function figureOf(menu, drawing, state, width) {
  const part = chosenPart(menu, drawing), scales = scalesOf(part, state);
  const legend = part.rows.length ? [] : [...new Set(part.traces.map((trace) => trace.who))];
  const isOnTop = (trace) => Number(looks[trace.mark].is_kept) - Number(looks[trace.mark].is_filled);
  const traces = [...part.traces].reverse().sort((a, b) => isOnTop(a) - isOnTop(b));
  const data = [...traces.map((trace, order) => plotted(trace, scales, order)), ...levels(part, scales)];
  const caption = traces.length ? captionOf(part, scales, data) : "No contestant that is shown has this.";
  return { drawing, traces, scales, data, layout: layoutOf(part, scales, width), legend, caption };
}
