// One Plotly chart, with its scales, zoom and card. A figure is a function from a Chart to what it should draw.

const IS_TOUCH = matchMedia("(pointer: coarse)").matches;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false };
const AXIS = { gridcolor: "#ececec", zeroline: false, showline: true, linecolor: "#888", automargin: true, exponentformat: "e" };
const HEIGHT = 380;

// Plotly reads a few HTML tags in its text.
function literal(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function styled({ colour, dashes, symbol }, width = 2) {
  const dash = dashes.length ? dashes.map((length) => `${length}px`).join(",") : "solid";
  return { line: { color: colour, width, dash }, marker: { color: colour, symbol, size: 7 } };
}

function extent(values) {
  let low = Infinity, high = -Infinity;
  for (const value of values.filter(Number.isFinite)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

// An axis for scores. Those past `limit`, on the bad side, would flatten the rest, and are left off it.
class Scale {
  constructor(values, rises, limit) {
    let [low, high] = extent(values);
    if (low > high) [low, high] = [1, 1];
    const [positive] = extent(values.filter((value) => value > 0)), canLog = low >= 0 && high > 0;
    this.leavesOut = rises ? low < limit && limit < high : high > limit && limit > low;
    if (this.leavesOut) [low, high] = rises ? [limit, high] : [low, limit];
    const wantsLog = view.scale === "automatic" ? !rises && high > 4 * positive : view.scale !== "linear";
    this.isLog = wantsLog && canLog;
    this.remark = view.scale.startsWith("log") && !canLog ? " The scale is linear, as some values are not positive." : "";
    if (this.isLog && low === 0) this.remark = " Zero is drawn at the least positive value.";
    this.floor = positive;
    const ends = this.isLog ? [Math.max(low, positive), Math.max(high, positive)].map(Math.log10) : [low, high];
    const pad = 0.04 * (ends[1] - ends[0]) || 0.05 * Math.abs(ends[1]) || 1;
    this.range = [ends[0] - pad, ends[1] + pad];
    [this.low, this.high] = this.isLog ? this.range.map((end) => 10 ** end) : this.range;
    this.rises = rises;
  }

  // Where a line passes. A log scale has its zeros at the least positive value.
  place(value) {
    return !Number.isFinite(value) ? null : this.isLog ? Math.max(value, this.floor) : value;
  }

  isOff(value) {
    return !Number.isFinite(value) || (this.rises ? value < this.low : value > this.high);
  }

  // Where a dot goes: on the bad edge, if it is off the chart.
  clamp(value) {
    return this.isOff(value) ? (this.rises ? this.low : this.high) : this.place(value);
  }

  axis(title) {
    return { type: this.isLog ? "log" : "linear", range: this.range, title: { text: literal(title) } };
  }
}

// A log axis gets whole numbers at its ticks, where Plotly would write the digit alone.
function finished(axis, zoomed) {
  return { ...AXIS, minorloglabels: "complete", ...axis, ...(zoomed && { range: [...zoomed], autorange: false }) };
}

class Chart {
  constructor(node, figure, problem) {
    Object.assign(this, { node, figure, problem, zoom: {}, isWhole: false, canDrag: !IS_TOUCH, isStale: true });
    this.plot = element("div");
    this.legend = element("div", { className: "legend" });
    this.caption = element("figcaption");
    this.choices = element("span");
    const button = (words, change) => element("button", { onclick: () => (change(), this.draw()) }, words);
    this.buttons = {
      drag: button("Zoom", () => (this.canDrag = true)),
      whole: button("Include outliers", () => (this.isWhole = true)),
      reset: button("Reset the view", () => this.reset()),
    };
    node.append(element("div", { className: "tools" }, this.choices, ...Object.values(this.buttons)));
    node.append(this.plot, this.legend, this.caption);
  }

  reset() {
    Object.assign(this, { zoom: {}, isWhole: false, canDrag: !IS_TOUCH });
  }

  // The index that is chosen in this chart's menu, which the first call makes.
  chosen(title, options, initial = 0) {
    if (!this.menu) {
      this.menu = element("select", { onchange: () => this.draw() }, ...options.map((text) => element("option", {}, text)));
      this.menu.selectedIndex = initial;
      this.choices.append(element("label", {}, `${title} `, this.menu));
    }
    return this.menu.selectedIndex;
  }

  // The limit is a multiple of a falling score's start, or twice as far below a rising one's as its best is above.
  scale(values, starts, rises, multiple = 3) {
    const [least, most] = extent(starts), [lowest, best] = extent(values);
    const limit = rises ? least - 2 * Math.abs(best - least) : lowest >= 0 && most > 0 ? multiple * most : NaN;
    this.scores = new Scale(values, rises, this.isWhole ? NaN : limit);
    return this.scores;
  }

  // `about(index)` describes a point of the trace. A trace without it doesn't answer to the pointer.
  add(who, trace, about) {
    if (who !== undefined) this.drawn.add(who);
    this.abouts.push(about);
    this.traces.push({ uid: `w${who}x${this.traces.length}`, hoverinfo: about ? "none" : "skip", mode: "lines", ...trace });
  }

  // A zoom holds for as long as the axes mean the same.
  showing(...subject) {
    const key = JSON.stringify([...subject, view.scale]);
    if (key !== this.subject) this.reset();
    this.subject = key;
  }

  draw() {
    Object.assign(this, { traces: [], abouts: [], drawn: new Set(), scores: null, isStale: false });
    const { caption, xaxis, yaxis, ...layout } = this.figure(this, this.problem);
    const hint = this.canDrag ? " Drag to zoom." : "";
    this.caption.textContent = this.traces.length ? caption + (this.scores?.remark ?? "") + hint : "No contestant that is shown has this.";
    const keys = layout.hasLabels ? [] : [...this.drawn].sort((a, b) => a - b);
    this.legend.replaceChildren(...keys.map((who) => element("span", {}, swatch(who), contestants[who].label)));
    this.buttons.drag.hidden = this.canDrag;
    this.buttons.whole.hidden = !this.scores?.leavesOut;
    this.buttons.reset.hidden = !(this.zoom.x || this.zoom.y || this.isWhole || (IS_TOUCH && this.canDrag));
    const isNew = !this.node.dataset.drawn;
    Plotly.react(this.plot, this.traces, {
      width: this.node.clientWidth, height: HEIGHT, margin: { l: 50, r: 12, t: 10, b: 45 }, showlegend: false,
      font: { family: "system-ui, sans-serif", size: 12, color: "#333" }, hovermode: "closest", hoverdistance: 30,
      dragmode: this.canDrag && "zoom", xaxis: finished(xaxis, this.zoom.x), yaxis: finished(yaxis, this.zoom.y), ...layout,
    }, CONFIG);
    this.node.dataset.drawn = Number(this.node.dataset.drawn ?? 0) + 1;
    if (isNew) this.listen();
  }

  listen() {
    const describe = (pin) => ({ points: [point] }) => {
      const about = this.abouts[point.curveNumber]?.(point.pointNumber), { left, top } = this.plot.getBoundingClientRect();
      if (about) showCard(about, left + point.bbox.x0 - this.plot.offsetLeft, top + point.bbox.y0 - this.plot.offsetTop, pin);
    };
    this.plot.on("plotly_hover", describe(false));
    this.plot.on("plotly_click", describe(true));
    this.plot.on("plotly_unhover", () => isPinned() || closeCard());
    this.plot.on("plotly_doubleclick", () => (closeCard(), this.reset(), this.draw()));
    this.plot.on("plotly_relayout", (changes) => {
      for (const axis of ["x", "y"]) {
        if (`${axis}axis.range[0]` in changes || `${axis}axis.range[1]` in changes) {
          this.zoom[axis] = [...this.plot.layout[`${axis}axis`].range];
        }
      }
      this.draw();
    });
  }
}
