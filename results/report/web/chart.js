// One figure on the page, with its menu, zoom and cards.

const IS_TOUCH = matchMedia("(pointer: coarse)").matches;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false, showAxisDragHandles: false };
const SAME_PLACE = 5, REACH = 30; // pixels

class Chart {
  constructor(node, menu) {
    Object.assign(this, { node, menu, canDrag: !IS_TOUCH, isStale: true });
    const button = (words, onclick) => element("button", { onclick }, words);
    const options = menu.choices.map(({ name }) => element("option", {}, name));
    this.select = element("select", { onchange: () => this.change({ choice: this.select.selectedIndex, zoom: {}, isWhole: false }) }, ...options);
    this.buttons = {
      drag: button("Zoom", () => ((this.canDrag = true), this.draw())),
      whole: button("Include outliers", () => this.change({ isWhole: true, zoom: {} })),
      reset: button("Reset the view", () => this.reset()),
    };
    this.parts = { caption: element("figcaption"), plot: element("div"), legend: element("div", { className: "legend" }) };
    this.command = element("div");
    const question = element("label", { hidden: options.length < 2 }, `${menu.question} `, this.select);
    const saves = ["png", "svg"].map((format) => button(`Save ${format.toUpperCase()}`, () => save(this.figureAt(SAVED_WIDTH), format)));
    const forPaper = element("details", {}, element("summary", {}, "For a paper"), this.command);
    node.append(...Object.values(this.parts), element("div", { className: "tools" }, ...saves, forPaper));
    node.prepend(element("div", { className: "tools" }, question, ...Object.values(this.buttons)));
  }

  get state() {
    return view.figures.get(this.menu.name);
  }

  change(changes) {
    Object.assign(this.state, changes);
    view.at = this.node.id;
    writeAddress();
    closeCard();
    this.draw();
  }

  reset() {
    this.canDrag = !IS_TOUCH;
    this.change({ zoom: {}, isWhole: false });
  }

  figureAt(width) {
    const { by_cost } = this.menu.choices[this.state.choice], drawing = by_cost[view.across] ?? by_cost.steps ?? by_cost[""];
    const figure = figureOf(this.menu, drawing, this.state, width);
    if (by_cost.steps && !by_cost[view.across]) figure.caption += " These trials were not timed, so this is by steps.";
    return figure;
  }

  draw(width = this.node.clientWidth) {
    const { plot, legend, caption } = this.parts, { choice, zoom, isWhole } = this.state, figure = this.figureAt(width);
    Object.assign(this, { figure, isStale: false });
    this.select.selectedIndex = choice;
    caption.textContent = figure.caption;
    legend.replaceChildren(...figure.legend.map((who) => element("span", {}, ...named(who))));
    this.command.replaceChildren(...(figure.traces.length ? [copyable(plotCommand(figure))] : []));
    this.buttons.drag.hidden = this.canDrag;
    this.buttons.whole.hidden = !(figure.scales.x.leavesOut || figure.scales.y.leavesOut);
    this.buttons.reset.hidden = !(zoom.x || zoom.y || isWhole || (IS_TOUCH && this.canDrag));
    const pointing = { hovermode: false, dragmode: this.canDrag && "zoom", showlegend: false };
    Plotly.react(plot, figure.data, { ...figure.layout, ...pointing }, CONFIG);
    if (!this.node.dataset.drawn) this.listen();
    this.node.dataset.drawn = Number(this.node.dataset.drawn ?? 0) + 1;
  }

  coordinates(trace, i) {
    const { x, y } = this.figure.drawing;
    return [[y, trace.y[i]], [x, trace.x[i]]]
      .filter(([axis, value]) => axis.title && Number.isFinite(value))
      .map(([axis, value]) => `${axis.title.replace("; higher is better", "")}: ${axis.names[value] ?? inWords(value)}`);
  }

  about(trace, i) {
    const trial = this.menu.trials[trace.trials?.[i] ?? trace.trials?.[0]];
    const lines = [...(trace.notes ? [trace.notes[i]] : this.coordinates(trace, i)), trace.remark ?? "", ...(trial?.lines ?? [])];
    const command = trial && this.menu.commands[trace.who].join(trial.id);
    return { who: trace.who, lines: lines.flatMap((line) => line.split("\n")).filter(Boolean), command };
  }

  // What lies nearest to a place in the window. Dots and crosses hide each other and lie on lines, so all those
  // that are there answer, and before any line.
  pointsAt(clientX, clientY) {
    const { traces, data, layout: { width, height, margin, xaxis, yaxis } } = this.figure, box = this.parts.plot.getBoundingClientRect();
    const share = (position, { range: [from, to] }) => (position - from) / (to - from);
    const found = [];
    traces.forEach((trace, n) => looks[trace.mark].answers && data[n].x.forEach((position, i) => {
      const x = share(position, xaxis), y = 1 - share(data[n].y[i], yaxis);
      if (position === null || data[n].y[i] === null || Math.min(x, y) < 0 || Math.max(x, y) > 1) return;
      const left = box.left + margin.l + x * (width - margin.l - margin.r), top = box.top + margin.t + y * (height - margin.t - margin.b);
      const far = Math.hypot(left - clientX, top - clientY), isDot = looks[trace.mark].is_kept;
      if (far < REACH) found.push({ trace, i, left, top, isDot, far: far - SAME_PLACE * isDot });
    }));
    const [first] = found.sort((a, b) => a.far - b.far);
    return found.filter((each) => each === first || (each.isDot && Math.hypot(each.left - first.left, each.top - first.top) < SAME_PLACE));
  }

  // Plotly's own pointing takes a tap for a double click, and knows only the topmost point.
  listen() {
    const { plot } = this.parts;
    const describe = (pin) => ({ clientX, clientY }) => {
      const points = this.pointsAt(clientX, clientY);
      if (points.length) showCard(points.map(({ trace, i }) => this.about(trace, i)), points[0].left, points[0].top, pin);
      else if (!isPinned()) closeCard();
    };
    plot.addEventListener("mousemove", describe(false));
    plot.addEventListener("click", describe(true));
    plot.addEventListener("mouseleave", () => isPinned() || closeCard());
    plot.on("plotly_doubleclick", () => IS_TOUCH || setTimeout(() => this.reset())); // After the click that follows.
    plot.on("plotly_relayout", (changes) => {
      const zoom = { ...this.state.zoom };
      for (const axis of ["x", "y"].filter((each) => `${each}axis.range[0]` in changes)) {
        zoom[axis] = plot.layout[`${axis}axis`].range.map((end) => this.figure.scales[axis].value(end));
      }
      this.change({ zoom });
    });
  }
}
