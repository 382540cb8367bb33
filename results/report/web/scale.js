// An axis's scale and range, as in scales.py, since the reader changes what they must fit. Plotly is given positions,
// which on a log scale are logarithms, so every mark and line is placed by this one rule.

const clip = (value, low, high) => Math.min(Math.max(value, low), high);

function extent(values) {
  let low = Infinity, high = -Infinity;
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

function wantsLog(axis, least, positive, most) {
  if (least < 0 || most <= 0) return false;
  if (axis.role === "cost") return view.scale === "log-log";
  if (axis.role === "value" && view.scale !== "automatic") return view.scale !== "linear";
  return axis.scale === "automatic" ? !axis.rises && most > rules.log_from * positive : axis.scale === "log";
}

class Scale {
  // `isWhole` keeps the values past the axis's limit on the chart.
  constructor(axis, lines, isWhole) {
    Object.assign(this, { axis, isLog: false, low: -0.6, high: axis.names.length - 0.4, zero: null, leavesOut: false });
    this.isFromZero = ["cost", "count"].includes(axis.role);
    if (axis.names.length) return;
    let values = [...lines, axis.includes, axis.ticks].flat().filter(Number.isFinite);
    const within = values.filter((value) => axis.limit === null || (axis.rises ? value >= axis.limit : value <= axis.limit));
    this.leavesOut = !isWhole && within.length > 0 && within.length < values.length;
    values = this.leavesOut ? within : values.length ? values : [1];
    const [least, most] = extent(values), [positive] = extent(values.filter((value) => value > 0));
    this.isLog = wantsLog(axis, least, positive, most);
    let [low, high] = this.isLog ? [Math.log10(positive), Math.log10(most)] : [this.isFromZero ? 0 : least, most];
    if (this.isLog && least === 0) low = this.zero = low - (rules.zero_gap * (high - low) || 1);
    const pad = rules.pad * (high - low) || 0.05 * Math.abs(high) || 1;
    [this.low, this.high] = [low - pad / (this.isFromZero ? 3 : 1), high + pad];
  }

  // The ends are values. Those that this scale can't have leave it as it is.
  zoom(ends) {
    const [low, high] = (ends ?? [NaN, NaN]).map((end) => this.position(end));
    if (Number.isFinite(high - low) && high - low > 1e-14 * Math.abs(high)) Object.assign(this, { low, high });
    return this;
  }

  value(position) {
    return this.isLog ? 10 ** clip(position, -307, 308) : position;
  }

  position(value) {
    if (!this.isLog) return value;
    return value === 0 && this.zero !== null ? this.zero : value < 0 ? -Infinity : Math.log10(value);
  }

  has(value) {
    return this.low <= this.position(value) && this.position(value) <= this.high;
  }

  isOff(value) {
    const isPast = this.axis.rises ? this.position(value) < this.low : this.position(value) > this.high;
    return Math.abs(value) === Infinity || (isPast && this.axis.role === "value");
  }

  // Infinities go to the edge. So do all values that are off the chart, if they are to be kept.
  placed(value, isKept) {
    const length = this.high - this.low, isMoved = isKept ? this.isOff(value) : Math.abs(value) === Infinity;
    const margin = length * (isMoved ? -rules.inset * isKept : rules.farthest);
    return Number.isNaN(value) ? null : clip(this.position(value), this.low - margin, this.high + margin);
  }
}
