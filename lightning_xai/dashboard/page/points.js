// Plots with a point per sample.
import { html } from "./preact.js";

export function Scatter({ plot }) {
  const [width, height, left, bottom] = [520, 260, 64, 40];
  const range = (values) => [Math.min(...values), Math.max(...values)];
  const [xs, ys] = [range(plot.x), range([...plot.y, ...range(plot.x).map((x) => plot.slope * x)])];
  const across = (x) => left + ((x - xs[0]) / (xs[1] - xs[0] || 1)) * (width - left - 24);
  const up = (y) => height - bottom - ((y - ys[0]) / (ys[1] - ys[0] || 1)) * (height - bottom - 10);
  const ticks = ([low, high]) => [0, 0.25, 0.5, 0.75, 1].map((share) => low + share * (high - low));
  return html`<svg class="scatter" viewBox="0 0 ${width} ${height}" role="img" aria-label=${plot.title}>
    ${plot.x.map((x, index) => html`<circle cx=${across(x)} cy=${up(plot.y[index])} r="2.2" />`)}
    <line x1=${across(xs[0])} y1=${up(plot.slope * xs[0])} x2=${across(xs[1])} y2=${up(plot.slope * xs[1])} />
    ${ticks(xs).map((x) => html`<text x=${across(x)} y=${height - 24} text-anchor="middle">${+x.toPrecision(3)}</text>`)}
    ${ticks(ys).map((y) => html`<text x=${left - 8} y=${up(y) + 4} text-anchor="end">${+y.toPrecision(3)}</text>`)}
    <text x=${(width + left) / 2} y=${height - 4} text-anchor="middle">${plot.x_label}</text>
  </svg>`;
}

export function Swarm({ plot }) {
  const [width, left, step] = [560, 150, 26];
  const height = step * plot.features.length + 24;
  const reach = Math.max(...plot.points.flat().map(([value]) => Math.abs(value))) || 1;
  const across = (value) => left + ((value / reach + 1) / 2) * (width - left - 24);
  const colour = (level) =>
    level == null ? "grey" : `color-mix(in oklch, #f57c00 ${100 * level}%, #2f7de1)`;
  return html`<svg class="scatter" viewBox="0 0 ${width} ${height}" role="img" aria-label=${plot.title}>
    <line x1=${across(0)} x2=${across(0)} y1="0" y2=${height - 24} />
    ${plot.features.map(
      (name, row) => html`
      <text x=${left - 10} y=${step * (row + 0.65)} text-anchor="end"><title>${name}</title>${name.length > 22 ? `${name.slice(0, 21)}…` : name}</text>
      ${plot.points[row].map(([value, offset, level]) => html`<circle cx=${across(value)} cy=${step * (row + 0.5 + 0.4 * offset)} r="2.4" style=${{ fill: colour(level), opacity: 0.85 }} />`)}`,
    )}
    ${[-1, -0.5, 0, 0.5, 1].map((share) => html`<text x=${across(share * reach)} y=${height - 6} text-anchor="middle">${+(share * reach).toPrecision(2)}</text>`)}
  </svg>`;
}
