// Tables: all that one callback has stored.
import { Grid } from "./grid.js";
import { chosenOf, fromPass, sampleOpener } from "./place.js";
import { html, useState } from "./preact.js";
import { REPORT } from "./report.js";
import { useView } from "./server.js";
import { Sheets } from "./sheets.js";
import { go, store } from "./store.js";
import { pValue } from "./text.js";
import { Answer, Empty, Interval, linkTo, Pager, Panel } from "./widgets.js";

const LONG_TEXT = 30;
const TRAINING_IDS = ["twin_id", "neighbour_id"];

function Cell({ at, answer, row, index }) {
  const title = answer.columns[index];
  const value = row[index];
  if (title === "p_value") return pValue(value);
  if (answer.figures[index]) {
    const [low, high] = ["low", "high"].map((end) => row[answer.columns.indexOf(`${title}_${end}`)]);
    return html`<${Interval} name=${at.summary.task === "regression" && title !== "error_rate" ? "mae" : title} value=${value} low=${low} high=${high} />`;
  }
  const open = TRAINING_IDS.includes(title) && sampleOpener(at, value, undefined, "train");
  const openThis = (event) => {
    event.stopPropagation();
    open();
  };
  return open
    ? html`<a ...${linkTo(openThis)}>${value}</a>`
    : typeof value === "boolean"
      ? value && "yes"
      : value;
}

function columnsOf(at, answer, only) {
  const { columns, cells, amounts } = answer;
  return columns.flatMap((title, index) => {
    const isEnd = /_(low|high)$/.test(title) && columns.includes(title.replace(/_(low|high)$/, ""));
    if (isEnd || title === "key" || (only && !only.includes(title))) return [];
    const longest = Math.max(...cells.map((row) => (typeof row[index] === "string" ? row[index].length : 0)));
    return {
      index,
      title: title.replaceAll("_", " "),
      kind: longest > LONG_TEXT ? "long" : null,
      value: (row) => (amounts[index] ? amounts[index][cells.indexOf(row)] : row[index]),
      show: (row) => html`<${Cell} at=${at} answer=${answer} row=${row} index=${index} />`,
    };
  });
}

export function Table({ at, callback, name, only }) {
  const [{ page, order }, setPlace] = useState({ page: 0, order: [] });
  const answer = useView(["table", at.run.name, callback.number, name, page, ...order]);
  const field = (row, title) => row[answer.columns.indexOf(title)];
  const onRow = (row) =>
    answer.columns.includes("id") && sampleOpener(at, field(row, "id"), callback.number, field(row, "stage"));
  const onOrder = ({ index }, descending) => setPlace({ page: 0, order: [index, descending] });
  return html`<${Answer} of=${answer}>${() =>
    !answer.count
      ? html`<${Empty}>None.<//>`
      : html`
    <${Grid} rows=${answer.cells} columns=${columnsOf(at, answer, only)} onRow=${onRow} onOrder=${!REPORT && answer.count > answer.size ? onOrder : null} />
    <${Pager} page=${page} of=${answer} set=${(next) => setPlace({ page: next, order })} />`}<//>`;
}

export function Tables({ at }) {
  const { callbacks } = at.summary;
  const callback = chosenOf(callbacks, store.view.tables);
  if (!callback) return html`<${Panel} wide title="Tables"><${Empty}>This stage has none.<//><//>`;
  return html`
    <nav class="chips wide">${callbacks.map(({ name }) => html`<button aria-pressed=${name === callback.name} onClick=${() => go({ tables: name })}>${name}</button>`)}</nav>
    <${Sheets} at=${at} callback=${callback} />
    ${Object.entries(callback.tables).map(
      ([name, caption]) => html`
      <${Panel} wide key=${name + at.run.name} title=${name.split("/").at(-1).replaceAll("_", " ")} note=${fromPass(at, callback) + caption}>
        <${Table} at=${at} callback=${callback} name=${name} />
      <//>`,
    )}`;
}
