// One figure on the page, with its menu, zoom and cards.

const IS_TOUCH = matchMedia("(pointer: coarse)").matches;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false, showAxisDragHandles: false };
const SAME_PLACE = 5; // pixels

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
    const pointing = { hovermode: "closest", hoverdistance: 30, dragmode: this.canDrag && "zoom", showlegend: false };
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

  // Dots and crosses can hide each other, and lie on lines. All those at the point answer, or else the point itself.
  pointsAt({ curveNumber, pointNumber, xaxis, yaxis, x, y }) {
    const { traces, data } = this.figure, distance = (a, b) => Math.hypot(xaxis.l2p(a) - xaxis.l2p(x), yaxis.l2p(b) - yaxis.l2p(y));
    const found = traces.flatMap((trace, n) => {
      const isDots = looks[trace.mark].is_kept && looks[trace.mark].answers;
      return isDots ? data[n].x.map((own, i) => ({ trace, i, far: distance(own, data[n].y[i]) })) : [];
    });
    const near = found.filter(({ far }) => far < SAME_PLACE).sort((a, b) => a.far - b.far);
    return (near.length ? near : [{ trace: traces[curveNumber], i: pointNumber }]).map(({ trace, i }) => this.about(trace, i));
  }

  listen() {
    const { plot } = this.parts;
    const describe = (pin) => ({ points: [point] }) => {
      const { left, top } = plot.getBoundingClientRect(), { l, t } = this.figure.layout.margin;
      showCard(this.pointsAt(point), left + l + point.xaxis.l2p(point.x), top + t + point.yaxis.l2p(point.y), pin);
    };
    plot.on("plotly_hover", describe(false));
    plot.on("plotly_click", describe(true));
    plot.on("plotly_unhover", () => isPinned() || closeCard());
    plot.on("plotly_doubleclick", () => IS_TOUCH || this.reset()); // Plotly counts one tap as two clicks.
    plot.on("plotly_relayout", (changes) => {
      const zoom = { ...this.state.zoom };
      for (const axis of ["x", "y"].filter((each) => `${each}axis.range[0]` in changes)) {
        zoom[axis] = plot.layout[`${axis}axis`].range.map((end) => this.figure.scales[axis].value(end));
      }
      this.change({ zoom });
    });
  }
}
