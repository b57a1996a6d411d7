// Conditions: the headline as a heat map, by model and by epoch, with before-and-after pictures.
const MOST_EPOCHS = 16;

// `rows` is [[name, ...values]]. Values that are no shares are shaded against the largest.
function HeatMap({ columns, rows, onColumn, marked, ofShares }) {
  const top = ofShares ? 1 : Math.max(...rows.flatMap((row) => row.slice(1))) || 1;
  const shade = (value) => value != null && { background: `rgb(var(--heat) / ${0.06 + (0.94 * value) / top})`, color: value / top > 0.6 ? "white" : "inherit" };
  return html`<div class="scroll"><table class="heat">
    <thead><tr><th />${columns.map((title, index) => html`
      <th class=${index === marked && "chosen"}>${onColumn ? html`<button onClick=${() => onColumn(index)}>${title}</button>` : title}</th>`)}</tr></thead>
    <tbody>${rows.map(([name, ...shares]) => html`<tr><th>${name}</th>
      ${shares.map((share) => html`<td style=${shade(share)}>${share == null ? "–" : fixed(share, columns.length > 6 ? 2 : 3)}</td>`)}
    </tr>`)}</tbody>
  </table></div>`;
}

function ConditionsOf({ at, callback }) {
  const prefix = `${callback}/${at.stage}/`;
  const matrix = useView(["table", at.run.name, at.number, `${prefix}condition_matrix_table`, 0]);
  const { numbers, epochs, scalars } = at.history;
  const { name: metric, title, share } = at.summary.headline;
  const ran = numbers.map((_, index) => index).filter((index) => scalars[`${prefix}worst_${metric}`]?.[index] != null);
  const shown = ran.filter((index, place) => (ran.length - 1 - place) % Math.ceil(ran.length / MOST_EPOCHS) === 0 || numbers[index] === at.number);
  const series = [
    ["unchanged", `${named(at.summary, "Recorder")[0]}/${at.stage}/${metric}`],
    ...Object.keys(scalars).filter((name) => name.startsWith(prefix) && name.endsWith(`/${metric}`))
      .map((name) => [decodeURIComponent(name.slice(prefix.length, -metric.length - 1)), name]),
  ];
  return html`
    <${Panel} wide title="${title} under each condition, by epoch">
      <${HeatMap} ofShares=${share} columns=${shown.map((index) => epochs[index])} marked=${shown.findIndex((index) => numbers[index] === at.number)}
        rows=${series.map(([title, name]) => [title, ...shown.map((index) => scalars[name]?.[index])])} onColumn=${(place) => at.go({ number: numbers[shown[place]] })} />
    <//>
    <${Panel} title="By model, in this pass">
      <${Answer} of=${matrix}>${({ columns, cells }) => html`<${HeatMap} ofShares=${share} columns=${columns.slice(1)} rows=${cells} />`}<//>
      <p /><${Table} at=${at} name="${prefix}table" only=${["condition", metric, `${metric}_drop`, "flip_rate", "score_change", "p_value"]} />
    <//>
    <${Sheets} at=${at} callback=${callback} />`;
}

function Conditions({ at }) {
  const callbacks = named(at.summary, "Interventions");
  if (!callbacks.length) return html`<${Panel} wide title="Conditions"><${Empty}>No Interventions ran in this pass.<//><//>`;
  return callbacks.map((callback) => html`<${ConditionsOf} at=${at} callback=${callback} />`);
}
