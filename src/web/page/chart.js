// A line chart over steps. The pointer or the arrow keys pick a step to read.

import { count, fill, h, svg } from "./dom.js";

const HEIGHT = 220;
const MARGIN = { left: 52, right: 14, top: 10, bottom: 24 };

// Round values that span low to high in about `wanted` gaps.
function ticks(low, high, wanted, smallest = 0) {
  const rough = (high - low || Math.abs(high) || 1) / wanted;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(smallest, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999));
  const first = Math.floor(low / gap);
  const last = Math.max(first + 1, Math.ceil(high / gap));
  return Array.from({ length: last - first + 1 }, (_, i) => Number(((first + i) * gap).toPrecision(12)));
}

const short = (value) =>
  Math.abs(value) >= 1000
    ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 5 })
    : String(value);

// The lowest and highest point of each column of pixels, so that a long run is quick to draw and hides no spike.
function thinned(points, x) {
  const kept = [];
  for (let start = 0, end = 0; start < points.length; start = end) {
    let [low, high] = [points[start], points[start]];
    for (; end < points.length && Math.floor(x(points[end][0])) === Math.floor(x(points[start][0])); ++end) {
      if (points[end][1] < low[1]) low = points[end];
      if (points[end][1] > high[1]) high = points[end];
    }
    kept.push(...new Set([low, high].sort((a, b) => a[0] - b[0])));
  }
  return kept;
}

// A centred moving mean over about a twentieth of the points.
export function smoothed(points) {
  const reach = Math.floor(points.length / 40);
  const sums = [0];
  for (const [, value] of points) sums.push(sums.at(-1) + value);
  return points.map(([step], i) => {
    const [from, to] = [Math.max(0, i - reach), Math.min(points.length, i + Math.min(i, reach) + 1)];
    return [step, (sums[to] - sums[from]) / (to - from)];
  });
}

export class Chart {
  #series = [];
  #steps = 1;
  #picked = null; // an index into the first series
  #stepAt = null;

  constructor(title, { fromZero = false } = {}) {
    this.title = title;
    this.fromZero = fromZero;
    this.legend = h("div.legend");
    this.readout = h("output.readout", { "aria-live": "off" });
    this.plot = h("div.plot", {
      tabindex: 0,
      role: "img",
      onpointermove: (event) => this.#pickNear(event.clientX - this.plot.getBoundingClientRect().left),
      onpointerleave: () => this.#pick(null),
      onblur: () => this.#pick(null),
      onkeydown: (event) => this.#onKey(event),
    });
    this.element = h(
      "section.card.chart",
      { "aria-label": title },
      h("div.heading", h("h2", title), this.readout),
      this.plot,
      this.legend,
    );
    new ResizeObserver(() => this.#draw()).observe(this.plot);
  }

  // Each series is {name, style, points: [[step, value], ...]}, and the first is the one that is read out.
  show(series, steps, format) {
    this.#series = series;
    const taken = series[0].points.at(-1)?.[0] ?? 0;
    this.#steps = Math.max(1, taken, Math.min(steps ?? Infinity, ticks(0, Math.max(taken, 10), 4, 1).at(-1)));
    this.format = format;
    fill(
      this.legend,
      series.filter(({ points }) => points.length).map(({ name, style }) => h(`span.${style}`, name)),
    );
    this.#draw();
  }

  #pick(index) {
    this.#picked = index;
    this.readout.ariaLive = index !== null && document.activeElement === this.plot ? "polite" : "off";
    this.#draw();
  }

  #pickNear(left) {
    if (!this.#stepAt) return;
    const index = this.#series[0].points.findIndex(([step]) => step >= Math.round(this.#stepAt(left)));
    this.#pick(index < 0 ? null : index);
  }

  #onKey(event) {
    const last = (this.#series[0]?.points.length ?? 0) - 1;
    const move = {
      ArrowLeft: -1,
      ArrowRight: 1,
      PageDown: -Math.ceil(last / 20),
      PageUp: Math.ceil(last / 20),
      Home: -last,
      End: last,
    }[event.key];
    if (move === undefined || last < 0) return;
    event.preventDefault();
    this.#pick(Math.max(0, Math.min(last, (this.#picked ?? last) + move)));
  }

  #draw() {
    const width = this.plot.clientWidth;
    const points = this.#series[0]?.points ?? [];
    if (!points.length || !width) {
      this.#stepAt = null;
      this.plot.ariaLabel = `${this.title}: no steps yet`;
      fill(this.readout);
      fill(this.plot, h("p.note", "No steps yet"));
      return;
    }
    let [low, high] = [this.fromZero ? 0 : Infinity, -Infinity];
    for (const each of this.#series)
      for (const [, value] of each.points) [low, high] = [Math.min(low, value), Math.max(high, value)];
    const levels = ticks(low, high, 4);
    const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
    const x = (step) => MARGIN.left + (step / this.#steps) * (right - MARGIN.left);
    const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);
    this.#stepAt = (left) => ((left - MARGIN.left) / (right - MARGIN.left)) * this.#steps;
    const path = (line) =>
      "M" +
      thinned(line, x)
        .map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`)
        .join("L");

    const [step, value] = points[this.#picked] ?? points.at(-1);
    fill(this.readout, `Step ${count(step)}: `, h("b", this.format(value)));
    this.plot.ariaLabel = `${this.title}: ${this.format(points[0][1])} at first, and ${this.format(points.at(-1)[1])} at step ${points.at(-1)[0]}. The arrow keys read other steps.`;
    fill(
      this.plot,
      svg(
        "svg",
        { width, height: HEIGHT, "aria-hidden": "true" },
        levels.map((level) => [
          svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
          svg("text", { x: MARGIN.left - 8, y: y(level) + 4, "text-anchor": "end" }, short(level)),
        ]),
        ticks(0, this.#steps, Math.max(2, width / 90), 1)
          .filter((at) => at <= this.#steps)
          .map((at) => svg("text", { x: x(at), y: HEIGHT - 6, "text-anchor": "middle" }, short(at))),
        this.#series
          .filter((each) => each.points.length)
          .map(({ style, points: line }) =>
            svg(
              "g",
              { class: style },
              svg("path", { d: path(line) }),
              style === "held" &&
                line.length <= 50 &&
                line.map(([at, level]) => svg("circle", { cx: x(at), cy: y(level), r: 3 })),
            ),
          ),
        this.#picked !== null &&
          svg("line", { class: "cursor", x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom }),
        svg("circle", { class: "now", cx: x(step), cy: y(value), r: 3.5 }),
      ),
    );
  }
}
