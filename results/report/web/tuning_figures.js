// The figures of tuning trials, and of the reference's other lengths.

// The axis for the values of one setting, and where each lies on it.
function settingAxis(name, values) {
  const title = { text: literal(name) };
  if (values.every((value) => typeof value === "number")) {
    const [low, high] = extent(values), isLog = low > 0 && high > 10 * low && !(high >= 0.9 && high < 1);
    return [{ type: isLog ? "log" : "linear", autorange: true, title }, (value) => value];
  }
  const names = [...new Set(values.map(String))].sort(collator.compare);
  const ticks = { tickvals: names.map((_, place) => place), ticktext: names.map((each) => literal(shortened(each, 24))) };
  return [{ type: "linear", range: [-0.5, names.length - 0.5], title, ...ticks }, (value) => names.indexOf(String(value))];
}

// A setting's `scores` are its mean, and then each trial's.
function addTried(chart, entry, column, place, metric, scale) {
  const { line, marker } = styled(contestants[entry.who]), isZoomed = !!(chart.zoom.x || chart.zoom.y);
  const x = (tried) => place(tried.values[column]), chosen = entry.tried.find((tried) => tried.is_chosen);
  const isAlike = (tried) => tried.search === 0 && tried.values.every((value, i) => i === column || value === chosen?.values[i]);
  const along = entry.tried.filter(isAlike).sort((a, b) => x(a) - x(b));
  chart.add(entry.who, { x: along.map(x), y: along.map((tried) => scale.clamp(tried.scores[0])), line: { ...line, width: 1.5 } });
  const points = entry.tried.flatMap((tried) => tried.trials.map((trial, i) => ({ tried, trial, score: tried.scores[i + 1] })));
  const scores = points.map((point) => point.score);
  const trace = { x: points.map((point) => x(point.tried)), y: scores.map((score) => scale.clamp(score)) };
  chart.add(entry.who, { ...trace, ...dots(entry.who, scores, scale, isZoomed) }, (i) => {
    const { tried, trial, score } = points[i];
    return aboutTrial(entry, trial, tried.setting + (tried.is_chosen ? " (chosen)" : ""), `${metric.name} ${inWords(score)}`);
  });
  const ring = { color: marker.color, symbol: "circle-open", size: 18, line: { width: 2 } };
  if (chosen) chart.add(entry.who, { x: [x(chosen)], y: [scale.clamp(chosen.scores[0])], mode: "markers", marker: ring, cliponaxis: isZoomed });
}

function bySetting(chart, problem, name) {
  const entries = visible(problem.entries).filter((entry) => entry.tried.length && entry.tuned.includes(name));
  const [metric] = problem.metrics, column = (entry) => entry.tuned.indexOf(name);
  const scores = entries.flatMap((entry) => entry.tried.flatMap((tried) => tried.scores));
  // Scores far above the start would flatten the valleys.
  const scale = chart.scale(scores, startsOf(entries, metric), metric.rises, 1.2);
  const [xaxis, place] = settingAxis(name, entries.flatMap((entry) => entry.tried.map((tried) => tried.values[column(entry)])));
  for (const entry of [...entries].reverse()) addTried(chart, entry, column(entry), place, metric, scale);
  const others = entries.some((entry) => entry.tuned.length > 1) ? " of those that share the winner's other settings" : "";
  const caption = `A dot for each tuning trial, and a ring at the chosen setting. A line joins the means${others}.`;
  return { xaxis, yaxis: scale.axis(metric.title), caption: `${caption} × diverged, failed or is off the chart.` };
}

function byTrialsSpent(chart, problem) {
  const entries = visible(problem.entries), [metric] = problem.metrics;
  const scores = entries.flatMap((entry) => entry.progress.flatMap((search) => search.best));
  const scale = chart.scale(scores, startsOf(entries, metric), metric.rises);
  for (const { who, progress } of [...entries].reverse()) {
    const { line, marker } = styled(contestants[who]);
    for (const { spent, best } of progress) {
      const trace = { x: spent, y: best.map((score) => scale.place(score)), mode: "lines+markers" };
      const about = (i) => ({ who, lines: [`The best ${metric.name} in ${spent[i]} trials: ${inWords(best[i])}`] });
      chart.add(who, { ...trace, line: { ...line, shape: "hv" }, marker: { ...marker, maxdisplayed: 4 } }, about);
    }
  }
  const xaxis = { type: "linear", autorange: true, rangemode: "tozero", title: { text: "tuning trials" } };
  return { xaxis, yaxis: scale.axis(metric.title), caption: "The best score on the tuning seeds so far." };
}

function tuning(chart, problem) {
  const names = [...new Set(problem.entries.flatMap((entry) => (entry.tried.length ? entry.tuned : [])))];
  const rate = names.indexOf(problem.entries.find((entry) => entry.rate)?.rate);
  const index = chart.chosen("Score against", [...names, "trials spent"], Math.max(rate, 0));
  chart.showing(index);
  return index < names.length ? bySetting(chart, problem, names[index]) : byTrialsSpent(chart, problem);
}

function scaling(chart, problem) {
  if (!problem.scaling) return { xaxis: {}, yaxis: {} };
  const { reference, steps, low, middle, high, between, joined } = problem.scaling, rivals = visible(problem.scaling.rivals), [metric] = problem.metrics;
  chart.showing();
  const scale = chart.scale([...low, ...high, ...rivals.flatMap((rival) => rival.score)], startsOf(problem.entries, metric), metric.rises);
  addRange(chart, undefined, reference.colour, steps, low, high, scale);
  const own = { x: steps, y: middle.map((value) => scale.place(value)), mode: "markers", ...styled(reference) };
  chart.add(undefined, own, (i) => ({ lines: [reference.label, `Mean ${metric.name} after ${steps[i]} steps: ${inWords(middle[i])}`] }));
  chart.add(undefined, { x: between, y: joined.map((value) => scale.place(value)), mode: "lines", ...styled(reference) });
  if (reference.who !== null) chart.drawn.add(reference.who);
  for (const { who, steps: x, score, end, words } of rivals) {
    const { line, marker } = styled(contestants[who], 1.5), ends = { symbol: [marker.symbol, end], size: 10, line: { width: [0, 2], color: marker.color } };
    const trace = { x, y: score.map((value) => scale.clamp(value)), mode: "lines+markers", line, marker: { ...marker, ...ends, opacity: 1 } };
    chart.add(who, trace, () => ({ who, lines: [`Mean ${metric.name}: ${inWords(score[0])}`, `Speed-up: ${words}`] }));
  }
  return {
    xaxis: { type: "log", autorange: true, tickvals: steps, title: { text: "steps" } },
    yaxis: scale.axis(metric.title),
    caption: `The final score of ${reference.label} at each length, with a whole schedule: range and mean, which is geometric for a positive loss. ` +
      "A level line runs from each rival's mean, adjusted to the reference's seeds, to the length that matches it. An arrow means that no measured length does.",
  };
}
