// A line chart. The SVG stretches to its container, so the axis labels are HTML beside it.

import { html } from "./vendor/preact-htm.js";

/** Rounds up to 2, 4, 6, 8, 10, 20, 40..., so that the middle tick is an integer too. */
function roundAxisLimit(value) {
  const step = 2 * 10 ** Math.max(0, Math.floor(Math.log10(value)));
  return step * Math.max(1, Math.ceil(value / step));
}

function computeYRange(values, includeZero) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  if (includeZero) return [min < 0 ? -roundAxisLimit(-min) : 0, roundAxisLimit(Math.max(0, max))];
  return [min, max > min ? max : min + 1];
}

/** `series` is [{name, points: [[x, y], ...], isDashed}]. `formatX`, `formatY` label the axes. */
export function Chart({ series, formatX, formatY, includeZero = false }) {
  const allPoints = series.flatMap(({ points }) => points);
  const [xValues, yValues] = [0, 1].map((axis) => allPoints.map((point) => point[axis]));
  const [minX, maxX] = [Math.min(...xValues), Math.max(...xValues)];
  const [minY, maxY] = computeYRange(yValues, includeZero);
  const projectPoint = ([x, y]) =>
    `${(100 * (x - minX)) / (maxX - minX || 1)},${(100 * (maxY - y)) / (maxY - minY)}`;
  const describeSeries = ({ name, points }) =>
    `${name} from ${formatY(points[0][1])} to ${formatY(points.at(-1)[1])}`;
  const getClass = ({ isDashed }, index) => (isDashed ? "dashed" : `series-${index}`);
  // The first point is repeated, so that a series of one point is drawn as a dot.
  const renderLine = (line, index) => html`
    <polyline class=${getClass(line, index)}
      points=${[line.points[0], ...line.points].map(projectPoint).join(" ")} />
  `;
  const renderLegend = (line, index) =>
    html`<span class="legend ${getClass(line, index)}">${line.name}</span>`;
  const renderTicks = (values, format) =>
    values.map((value) => html`<span>${format(value)}</span>`);
  return html`
    <figure class="chart">
      <figcaption>${series.map(renderLegend)}</figcaption>
      <div class="y-axis" aria-hidden="true">
        ${renderTicks([maxY, (maxY + minY) / 2, minY], formatY)}
      </div>
      <svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img"
        aria-label=${series.map(describeSeries).join("; ")}>
        <path class="grid" d="M0 0H100M0 50H100M0 100H100" />
        ${series.map(renderLine)}
      </svg>
      <div class="x-axis" aria-hidden="true">${renderTicks([minX, maxX], formatX)}</div>
    </figure>
  `;
}
