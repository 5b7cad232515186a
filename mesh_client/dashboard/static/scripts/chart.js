// A line chart over time, with marks at failures and restarts. The only user of uPlot.

import { el, fill } from "dashboard/dom.js";
import * as format from "dashboard/format.js";

const MARKED_EVENTS = ["restarting", "failed"]; // In the order of drawing.
const FONT = "11px Inter, system-ui, sans-serif";
const TIME_STEPS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400,
];

export class Chart {
  #canvas = el("div", { role: "img" });
  #readout = el("span.note");
  #plot;
  #options;
  #series = [];
  #events = [];
  #range;

  /** `options` has a `title`, a `height`, a `format` for values, and maybe the axis' `steps`. */
  constructor(figure, options) {
    this.#options = options;
    this.#canvas.ariaLabel = `${options.title}, over time`;
    figure.append(el("figcaption", {}, el("span", {}, options.title), this.#readout), this.#canvas);
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.#canvas);
  }

  /** Draws each `{ values, color }` of `series`. A color names a CSS variable and a class. */
  show(times, series, range, events) {
    const colors = (all) => all.map((each) => each.color).join();
    const isAlike = this.#plot && colors(series) === colors(this.#series);
    [this.#series, this.#range, this.#events] = [series, range, events];
    const data = [times, ...(series.length ? series.map((each) => each.values) : [[]])];
    if (isAlike) return this.#plot.setData(data);
    this.#plot?.destroy();
    this.#plot = new uPlot(this.#settings(), data, this.#canvas);
  }

  #size() {
    return { width: this.#canvas.clientWidth, height: this.#options.height };
  }

  #settings() {
    const color = (name) => () => this.#resolve(name);
    const axis = { stroke: color("muted"), font: FONT, ticks: { show: false }, gap: 4 };
    const labels = (write) => (_, values) => values.map(write);
    const line = ({ color: name }) => ({
      stroke: color(name),
      width: 1.75,
      points: { show: true, size: 4, fill: color(name), filter: lonePoints },
    });
    return {
      ...this.#size(),
      padding: [10, 24, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      scales: {
        x: { range: () => this.#range },
        y: { range: (_, __, highest) => [0, highest * 1.1 || 1] },
      },
      axes: [
        {
          ...axis,
          size: 24,
          space: 80,
          incrs: [...TIME_STEPS, 7 * 86400],
          grid: { show: false },
          values: this.#timeLabels,
        },
        {
          ...axis,
          size: 58,
          space: 28,
          grid: { stroke: color("line"), width: 1 },
          values: labels(this.#options.format),
          incrs: this.#options.steps,
        },
      ],
      series: [{}, ...(this.#series.length ? this.#series.map(line) : [{}])],
      hooks: {
        draw: [(plot) => this.#drawEvents(plot)],
        setCursor: [(plot) => this.#readOut(plot)],
      },
    };
  }

  #timeLabels(_, times, __, ___, step) {
    return times.map(step >= 6 * 3600 ? (time) => format.moment(time).slice(0, -3) : format.clock);
  }

  /** Returns a variable's color in the present theme, since a canvas knows no variables. */
  #resolve(name) {
    this.#canvas.style.color = `var(--${name})`;
    return getComputedStyle(this.#canvas).color;
  }

  #drawEvents(plot) {
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    ctx.save();
    ctx.lineWidth = unit;
    for (const kind of MARKED_EVENTS) {
      // A restart follows its failure at once, so their heads are at opposite ends of the line.
      const [head, direction] = kind === "failed" ? [bbox.top, 1] : [bbox.top + bbox.height, -1];
      ctx.strokeStyle = ctx.fillStyle = this.#resolve(kind);
      for (const { time } of this.#events.filter((each) => each.kind === kind)) {
        if (time < this.#range[0] || time > this.#range[1]) continue;
        const x = Math.round(plot.valToPos(time, "x", true)) + 0.5;
        ctx.stroke(new Path2D(`M${x} ${bbox.top} v${bbox.height}`));
        ctx.fill(
          new Path2D(
            `M${x - 5 * unit} ${head} h${10 * unit} l${-5 * unit} ${direction * 8 * unit} z`,
          ),
        );
      }
    }
    ctx.restore();
  }

  #readOut({ cursor: { idx }, data }) {
    const value = ({ values, color }) =>
      values[idx] !== null && el(`strong.${color}`, {}, this.#options.format(values[idx]));
    fill(this.#readout, idx != null && [format.clock(data[0][idx]), this.#series.map(value)]);
  }
}

/** Returns the indexes of values between gaps, which a line alone would not show. */
function lonePoints(plot, series) {
  const values = plot.data[series];
  return [...values.keys()].filter(
    (i) => values[i] != null && values[i - 1] == null && values[i + 1] == null,
  );
}
