// The sheets, curves and plots that a callback has stored.
import { Chart } from "./charts.js";
import { fromPass, sampleOpener } from "./place.js";
import { Scatter, Swarm } from "./points.js";
import { html } from "./preact.js";
import { source } from "./report.js";
import { useView } from "./server.js";
import { store } from "./store.js";
import { fixed } from "./text.js";
import { linkTo, Panel } from "./widgets.js";

function Tile({ at, number, tile }) {
  const open = tile.sample && sampleOpener(at, tile.sample.id, number, tile.sample.stage);
  return html`<td class=${tile.tone} ...${linkTo(open)}>
    ${tile.picture && html`<img src=${source(tile.picture)} alt="" />`}
    ${[...tile.lines, tile.badge].map((line) => html`<div>${line}</div>`)}
  </td>`;
}

function Sheet({ at, callback, sheet }) {
  const panel = (note, content) =>
    html`<${Panel} title=${sheet.title} note=${fromPass(at, callback) + note}>${content}<//>`;
  if (sheet.points)
    return panel(
      "A point per sample. Orange is a high value of the feature, blue a low one, and grey has no order.",
      html`<${Swarm} plot=${sheet} />`,
    );
  if (sheet.slope != null)
    return panel(sheet.y_label, sheet.x.length > 0 && html`<${Scatter} plot=${sheet} />`);
  if (sheet.x) {
    const ticks = sheet.x_ticks ?? sheet.x.map((value) => fixed(value, 2));
    return panel(
      sheet.y_label,
      html`<${Chart} unit=${sheet.shares ?? true} x=${sheet.x} ticks=${ticks} xLabel=${sheet.x_label} lines=${Object.entries(sheet.lines)} />`,
    );
  }
  return panel(
    sheet.note,
    html`<div class="scroll"><table class="sheet">
    <thead><tr>${sheet.headings.map((heading) => html`<th>${heading}</th>`)}</tr></thead>
    <tbody>${sheet.rows.map((row) => html`<tr>${row.map((tile) => html`<${Tile} at=${at} number=${callback.number} tile=${tile} />`)}</tr>`)}</tbody>
  </table></div>`,
  );
}

export function Sheets({ at, callback }) {
  const answer = useView(["sheets", at.run.name, callback.number, callback.name]);
  const draw = (sheet) => html`<${Sheet} at=${at} callback=${callback} sheet=${sheet} />`;
  const isAsked = (sheet) => sheet.name === store.view.sheet;
  const sheets = [...(answer?.sheets ?? [])].sort((a, b) => isAsked(b) - isAsked(a));
  return html`<div class="panels" aria-busy=${answer?.stale}>${sheets.map(draw)}</div>`;
}
