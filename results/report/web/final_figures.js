// The figures of final trials.

const AXIS_TITLES = { steps: "steps", evaluations: "gradient + Hessian-vector evaluations", seconds: "seconds" };
const MOST_BANDS = 8; // More would hide each other.
const MOST_ROWS = 100;
const FROM_ZERO = { autorangeoptions: { minallowed: 0 } };
const ROW_PIXELS = 22;
const NARROW_PIXELS = 500;
const CROSS = { symbol: "x-thin-open", size: 8, line: { width: 1.5 } };

const valuesOf = (seed, metric) => seed.metrics.find(([name]) => name === metric.name)?.[1];
const startsOf = (entries, metric) => entries.flatMap((entry) => entry.seeds.map((seed) => valuesOf(seed, metric)?.[0]));

// The menu has the score, and those of the other metrics that `suits`, which is given an index.
function chosenMetric(chart, problem, suits = () => true) {
  const indices = [...problem.metrics.keys()].filter((index) => index === 0 || suits(index));
  const index = indices[chart.chosen("Metric", indices.map((each) => problem.metrics[each].name))];
  return [index, problem.metrics[index]];
}

// The points at which the metric was measured.
function measured(x, y) {
  return y.flatMap((value, i) => (Number.isNaN(value) ? [] : [{ x: x[i], y: value, i }]));
}

function addRange(chart, who, colour, x, low, high, scale) {
  const y = [...low, ...[...high].reverse()].map((value) => scale.place(value) ?? scale.clamp(value));
  chart.add(who, { x: [...x, ...[...x].reverse()], y, fill: "toself", fillcolor: `${colour}22`, line: { width: 0 } });
}

function addSeeds(chart, entry, metric, axis, scale) {
  const points = entry.seeds.flatMap((seed) => {
    const own = seed.costs[axis] ? measured(seed.costs[axis], valuesOf(seed, metric) ?? []) : [];
    return [...own.map((point) => ({ ...point, seed, isAlone: own.length === 1 })), { x: null, y: NaN }];
  });
  const { line, marker } = styled(contestants[entry.who], 1);
  const mode = points.some((point) => point.isAlone) ? "lines+markers" : "lines";
  const trace = { x: points.map((p) => p.x), y: points.map((p) => scale.place(p.y)), mode, line, marker, opacity: 0.55 };
  chart.add(entry.who, trace, (i) => {
    const { x, y, seed } = points[i];
    return aboutTrial(entry, seed, seed.setting, `${metric.name} ${inWords(y)} at ${x} ${axis}`);
  });
}

function addMedian(chart, entry, band, metric, axis, scale) {
  const x = band.costs[axis], y = band.middle.map((value) => scale.place(value)), [first] = entry.seeds;
  const { line, marker } = styled(contestants[entry.who]);
  const trace = { x, y, mode: "lines+markers", line, marker: { ...marker, maxdisplayed: 6 + (entry.who % 3) } };
  chart.add(entry.who, trace, (i) => ({
    who: entry.who,
    command: entry.command.join(first.id),
    lines: [
      `${metric.name} ${inWords(band.middle[i])} at ${x[i]} ${axis}`,
      `The median of ${entry.seeds.length} seeds, from ${inWords(band.low[i])} to ${inWords(band.high[i])}`,
      first.setting || "Nothing was tuned.",
      `This replays seed ${first.seed}:`,
    ],
  }));
  const last = y.findLastIndex((value) => value !== null);
  if (!entry.has_score && last >= 0) {
    const end = { x: [x[last]], y: [scale.clamp(band.middle[last])], mode: "markers", cliponaxis: !!chart.zoom.x };
    chart.add(entry.who, { ...end, marker: { ...marker, ...CROSS, size: 12 } });
  }
}

function curves(chart, problem) {
  const isCurve = (each) => problem.entries.some((entry) => entry.bands[each]?.middle.length > 1);
  const [index, metric] = chosenMetric(chart, problem, isCurve);
  const entries = visible(problem.entries).filter((entry) => entry.bands[index]);
  const axis = entries.every((entry) => entry.bands[index].costs[view.axis]) ? view.axis : "steps";
  chart.showing(index, axis);
  const isLogX = view.scale === "log-log", hasRanges = entries.length <= MOST_BANDS && !view.seeds;
  // A zoom across alone fits the height to what is left.
  const [from, to] = chart.zoom.x?.map((end) => (isLogX ? 10 ** end : end)) ?? [-Infinity, Infinity];
  const within = (x, y) => (x && y ? y.filter((_, i) => (x[i + 1] ?? x[i]) >= from && (x[i - 1] ?? x[i]) <= to) : []);
  const values = entries.flatMap((entry) => {
    const { costs, low, middle, high } = entry.bands[index];
    const seeds = view.seeds ? entry.seeds.flatMap((seed) => within(seed.costs[axis], valuesOf(seed, metric))) : [];
    return [...(hasRanges ? [low, middle, high] : [middle]).flatMap((y) => within(costs[axis], y)), ...seeds];
  });
  const scale = chart.scale(values, startsOf(entries, metric), metric.rises);
  for (const entry of [...entries].reverse()) {
    const band = entry.bands[index], { colour } = contestants[entry.who];
    if (hasRanges) addRange(chart, entry.who, colour, band.costs[axis], band.low, band.high, scale);
    if (view.seeds) addSeeds(chart, entry, metric, axis, scale);
    addMedian(chart, entry, band, metric, axis, scale);
  }
  const hasTarget = index === 0 && problem.target !== null, y = scale.place(problem.target);
  const target = { type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: "#555", width: 1, dash: "dot" } };
  const spread = view.seeds ? ", and each seed as a thin line" : hasRanges ? ", and their range" : "";
  const caption = [
    axis !== view.axis && `These trials were not timed, so this is by ${axis}.`,
    `The median of the seeds${spread}.`,
    !spread && `Ranges appear with ${MOST_BANDS} contestants or fewer.`,
    hasTarget && "The level dotted line is the target.",
    entries.some((entry) => !entry.has_score) && "× ends a contestant that has no score.",
  ];
  return {
    xaxis: { type: isLogX ? "log" : "linear", autorange: true, ...(!isLogX && FROM_ZERO), title: { text: AXIS_TITLES[axis] } },
    yaxis: scale.axis(metric.title),
    shapes: hasTarget ? [target] : [],
    caption: caption.filter(Boolean).join(" "),
  };
}

function shortened(label, most) {
  const characters = [...label], half = Math.floor(most / 2);
  return characters.length <= most ? label : [...characters.slice(0, half - 1), "…", ...characters.slice(-half)].join("");
}

// Dots in a contestant's colour, with a cross for each that is off the chart.
function dots(who, values, scale, isZoomed) {
  const { colour, symbol } = contestants[who], symbols = values.map((value) => (scale.isOff(value) ? CROSS.symbol : symbol));
  const line = { width: values.map((value) => (scale.isOff(value) ? CROSS.line.width : 0)) };
  return { mode: "markers", marker: { color: colour, size: 8, opacity: 0.7, symbol: symbols, line }, cliponaxis: isZoomed };
}

function finals(chart, problem) {
  const [index, metric] = chosenMetric(chart, problem), all = visible(problem.entries), entries = all.slice(0, MOST_ROWS);
  chart.showing(index);
  const scale = chart.scale(entries.flatMap((entry) => entry.ends[index]), startsOf(entries, metric), metric.rises);
  entries.forEach((entry, row) => {
    const ends = entry.ends[index], y = ends.map((_, i) => row + (0.5 * (i + 1)) / (ends.length + 1) - 0.25);
    const trace = { x: ends.map((end) => scale.clamp(end)), y, ...dots(entry.who, ends, scale, !!chart.zoom.x) };
    chart.add(entry.who, trace, (i) => aboutTrial(entry, entry.seeds[i], entry.seeds[i].setting, `${metric.name} ${inWords(ends[i])}`));
    const marker = { symbol: "line-ns-open", color: "black", size: 14, line: { width: 2 } };
    chart.add(entry.who, { x: [scale.place(entry.medians[index])], y: [row], mode: "markers", marker });
  });
  const most = Math.floor(chart.node.clientWidth / 14);
  const ticktext = entries.map((entry) => literal(shortened(contestants[entry.who].label, most)));
  const cut = entries.length < all.length ? ` These are the leading ${MOST_ROWS}.` : "";
  return {
    xaxis: scale.axis(chart.node.clientWidth < NARROW_PIXELS ? metric.title.replace("; higher is better", " ↑") : metric.title),
    yaxis: { tickvals: entries.map((_, row) => row), ticktext, range: [entries.length - 0.4, -0.6], fixedrange: true },
    height: 70 + ROW_PIXELS * Math.max(entries.length, 2),
    hasLabels: true,
    caption: `A dot for each seed, and a bar at their median. × has no value, or is off the chart.${cut}`,
  };
}

function performanceProfiles(chart) {
  const axis = profiles[view.axis] ? view.axis : "steps", shown = visible(profiles[axis]);
  chart.showing(axis);
  shown.forEach(({ who, steps: [taus, shares] }, place) => {
    // A slight offset keeps equal profiles from hiding each other.
    const offset = Math.min(0.008, 0.06 / shown.length) * (place - (shown.length - 1) / 2);
    const { line, marker } = styled(contestants[who]), y = shares.map((share) => share - offset);
    const words = (i) => `${Math.round(100 * shares[i])}% of problems within ${inWords(taus[i], 3)} times the ${axis} of the fastest`;
    chart.add(who, { x: taus, y, mode: "lines+markers", line: { ...line, shape: "hv" }, marker }, (i) => ({ who, lines: [words(i)] }));
  });
  return {
    xaxis: { type: "linear", autorange: true, title: { text: `τ, by ${axis}` } },
    yaxis: { range: [-0.05, 1.05], title: { text: "share of problems" } },
    caption: "The share of problems solved within τ times the cost of the fastest of all contestants, shown or not.",
  };
}
