// Conditions and attacks: the headline as a heat map, by epoch and by model, with before-and-after pictures.
import { Chart } from "./charts.js";
import { ATTACKS, fromPass, ofKind, openPass, titleOf } from "./place.js";
import { html } from "./preact.js";
import { useView } from "./server.js";
import { Sheets } from "./sheets.js";
import { go } from "./store.js";
import { Table } from "./tables.js";
import { budget, fixed } from "./text.js";
import { Answer, Empty, Panel } from "./widgets.js";

const MOST_EPOCHS = 16;

// `rows` is [[name, ...values]]. Values that are no shares are shaded against the largest.
function HeatMap({ columns, rows, onColumn, marked, ofShares }) {
  const top = ofShares ? 1 : Math.max(...rows.flatMap((row) => row.slice(1).map((value) => value ?? 0))) || 1;
  const shade = (value) =>
    value != null && {
      background: `rgb(var(--heat) / ${0.06 + (0.94 * value) / top})`,
      color: value / top > 0.6 ? "white" : "inherit",
    };
  return html`<div class="scroll"><table class="heat">
    <thead><tr><th />${columns.map(
      (title, index) => html`
      <th class=${index === marked && "chosen"}>${onColumn ? html`<button onClick=${() => onColumn(index)}>${title}</button>` : title}</th>`,
    )}</tr></thead>
    <tbody>${rows.map(
      ([name, ...values]) => html`<tr><th>${name}</th>
      ${values.map((value) => html`<td style=${shade(value)}>${value == null ? "–" : fixed(value, columns.length > 6 ? 2 : 3)}</td>`)}
    </tr>`,
    )}</tbody>
  </table></div>`;
}

// Returns [title, scalar's name] for each condition or budget of a callback.
function changesOf(at, { name, kind }, metric) {
  const pieces = Object.keys(at.history.scalars).map((scalar) => scalar.split("/"));
  const title = (change) =>
    ATTACKS.includes(kind) ? `${name} at ${budget(change)}` : decodeURIComponent(change);
  return pieces
    .filter((own) => own.length === 4 && own[0] === name && own[3] === metric)
    .map((own) => [title(own[2]), own.join("/")]);
}

function ByEpoch({ at, callbacks }) {
  const { numbers, epochs, scalars } = at.history;
  const { name: metric, title, share } = at.summary.headline;
  const changes = callbacks.flatMap((callback) => changesOf(at, callback, metric));
  if (!changes.length) return null;
  const ran = [...numbers.keys()].filter((index) => changes.some(([, name]) => scalars[name][index] != null));
  const shown = ran.filter(
    (index, place) =>
      (ran.length - 1 - place) % Math.ceil(ran.length / MOST_EPOCHS) === 0 ||
      numbers[index] === at.pass.number,
  );
  const series = [["unchanged", `${ofKind(at, "Recorder")[0]?.name}/${at.stage}/${metric}`], ...changes];
  return html`<${Panel} wide title="${title} under each condition and attack, by epoch">
    <${HeatMap} ofShares=${share} columns=${shown.map((index) => titleOf(at, numbers[index], epochs[index]).replace("epoch ", ""))} marked=${shown.findIndex((index) => numbers[index] === at.pass.number)}
      rows=${series.map(([heading, name]) => [heading, ...shown.map((index) => scalars[name]?.[index])])}
      onColumn=${(place) => openPass(at, numbers[shown[place]], epochs[shown[place]])} />
  <//>`;
}

function ByModel({ at, callback }) {
  const prefix = `${callback.name}/${at.stage}/`;
  const name = `${prefix}condition_matrix_table`;
  const matrix = useView(name in callback.tables && ["table", at.run.name, callback.number, name, 0]);
  const { name: metric, share } = at.summary.headline;
  return html`<${Panel} title="By model: ${callback.name}" note=${fromPass(at, callback)}>
    ${matrix && html`<${Answer} of=${matrix}>${({ columns, cells }) => html`<${HeatMap} ofShares=${share} columns=${columns.slice(1)} rows=${cells} /><p />`}<//>`}
    <${Table} at=${at} callback=${callback} name="${prefix}table" only=${["condition", metric, `${metric}_drop`, "flip_rate", "score_change", "p_value"]} />
  <//>`;
}

export function Robustness({ at, callback }) {
  const table = useView([
    "table",
    at.run.name,
    callback.number,
    `${callback.name}/${at.stage}/by_epsilon`,
    0,
  ]);
  const { name, title, share } = at.summary.headline;
  const action = html`<button onClick=${() => go({ view: "Tables", tables: callback.name })}>Tables</button>`;
  return html`<${Panel} title="${title} under attack: ${callback.name}" note=${fromPass(at, callback)} action=${action}>
    <${Answer} of=${table}>${({
      cells,
      amounts,
    }) => html`<${Chart} unit=${share} xLabel="epsilon" x=${amounts[0]}
      ticks=${cells.map(([epsilon]) => epsilon)} lines=${[[`robust ${name}`, cells.map((row) => row[1])]]} />`}<//>
  <//>`;
}

export function Conditions({ at }) {
  const callbacks = [...ofKind(at, "Interventions"), ...ofKind(at, ...ATTACKS)];
  if (!callbacks.length)
    return html`<${Panel} wide title="Conditions"><${Empty}>No Interventions and no attack ran on this stage.<//><//>`;
  return html`<${ByEpoch} at=${at} callbacks=${callbacks} />${callbacks.map(
    (callback) => html`
    <${ATTACKS.includes(callback.kind) ? Robustness : ByModel} at=${at} callback=${callback} /><${Sheets} at=${at} callback=${callback} />`,
  )}`;
}
