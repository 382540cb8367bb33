// A figure as a file, with its title, legend and caption, and as the command that draws it for a paper.

const SAVED_WIDTH = 760, LEGEND_TEXT = 260, LEGEND_KEY = 80;

function withAllItsText({ drawing, data, layout, legend, caption }) {
  const names = legend.map((who) => wrapped(contestants[who].label, LEGEND_TEXT));
  const keys = legend.map((who, i) => ({ ...styled(who, looks.line), x: [null], y: [null], name: literal(names[i]), showlegend: true }));
  const beside = legend.length ? widthOf(names.flat()) + LEGEND_KEY : 0, width = layout.width + beside;
  const heading = [...wrapped(drawing.title, width - 20), ...wrapped(caption, width - 20)], above = LINE_PIXELS * heading.length + 16;
  const margin = { ...layout.margin, t: layout.margin.t + above, r: layout.margin.r + beside, autoexpand: false };
  const height = above + Math.max(layout.height, 20 * names.flat().length + 40);
  const corner = { xref: "paper", yref: "paper", x: 0, y: 1, xanchor: "left", yanchor: "top", xshift: 8 - margin.l, yshift: margin.t - 6 };
  return {
    data: [...data, ...keys],
    layout: {
      ...layout, width, height, margin, showlegend: legend.length > 0, legend: { x: 1.02, y: 1, yanchor: "top", itemwidth: 40, maxheight: height },
      annotations: [{ ...corner, text: literal(heading), align: "left", showarrow: false }],
    },
    config: CONFIG,
  };
}

async function save(figure, format) {
  const whole = withAllItsText(figure), { width, height } = whole.layout;
  const href = await Plotly.toImage(whole, { format, width, height, scale: format === "png" ? 2 : 1 });
  element("a", { href, download: `${figure.drawing.file}.${format}` }).click();
}

function plotCommand({ drawing, traces, scales }) {
  const chosen = contestants.filter((_, who) => isChosen(who));
  const only = chosen.length < contestants.length ? chosen.map((each) => each.only) : [];
  const hasScale = view.scale !== "automatic" && Object.values(scales).some((scale) => scale.axis.role === "value");
  const options = [hasScale && `--scale=${view.scale}`, traces.some((trace) => trace.mark === "seed") && "--seeds"];
  return [drawing.command, ...options.filter(Boolean), ...only].join(" ");
}
