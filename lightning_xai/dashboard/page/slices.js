// Slices: the table, and the errors of the chosen slice.
import { Gallery } from "./gallery.js";
import { Grid, numberColumn, textColumn } from "./grid.js";
import { chosenOf, fromPass, ofKind } from "./place.js";
import { html } from "./preact.js";
import { canAsk } from "./report.js";
import { useView } from "./server.js";
import { go, store } from "./store.js";
import { hasWords, whole } from "./text.js";
import { Answer, Badge, Empty, Interval, Panel, Picker, Search } from "./widgets.js";

function sliceColumns(row = {}) {
  const figures = Object.keys(row).filter((name) => `${name}_low` in row);
  return [
    {
      ...textColumn("slice"),
      show: ({ slice, small }) => html`${slice}${small && html` <${Badge}>small<//>`}`,
    },
    ...["count", "groups"].filter((name) => name in row).map((name) => numberColumn(name, name, whole)),
    ...figures.map((name) => ({
      title: name,
      value: (one) => one[name],
      show: (one) =>
        html`<${Interval} name=${name} value=${one[name]} low=${one[`${name}_low`]} high=${one[`${name}_high`]} />`,
    })),
  ];
}

export function Slices({ at }) {
  const { view } = store;
  const callbacks = ofKind(at, "SliceMetrics");
  const callback = chosenOf(callbacks, view.slicer);
  const number = callback?.number ?? at.pass.number;
  const table = useView(callback && ["slices", at.run.name, number, callback.name]);
  const rows = table?.rows ?? [];
  const worst = callback?.findings[`${callback.name}/${at.stage}/worst`];
  const chosen = rows.find((row) =>
    view.slice === "worst" ? worst?.includes(` ${row.slice}: `) : row.key === view.slice,
  );
  const errorsOf = (row) => ["errors", at.run.name, number, row ? callback.name : "", row?.key ?? null];
  const action =
    callback &&
    html`
    ${callbacks.length > 1 && html`<${Picker} label="Callback" value=${callback.name} options=${callbacks.map(({ name }) => name)} set=${(slicer) => go({ slicer, slice: null })} />`}
    <${Search} label="Filter slices" field="filter" />`;
  const caption =
    table?.caption?.replace("In brackets:", at.summary.task === "regression" ? "$&" : "The bars are") ?? "";
  const first = at.summary.task === "classification" ? "most confident" : "worst";
  return html`
    <${Panel} title="Slices" wide=${at.summary.task === "regression"} action=${action} note=${callback && fromPass(at, callback) + caption}>
      ${
        !callback
          ? html`<${Empty}>No SliceMetrics ran on this stage.<//>`
          : html`<${Answer} of=${table}>${() => html`
        <${Grid} rows=${rows.filter((row) => hasWords(row.slice, view.filter))} columns=${sliceColumns(rows[0])} chosen=${(row) => row === chosen}
          onRow=${(row) => canAsk([...errorsOf(row), 0]) && (() => go({ slice: row === chosen ? null : row.key }))} />`}<//>`
      }
    <//>
    <${Panel} title=${chosen ? `Errors in ${chosen.slice}` : "All errors"} note="Those with a stored preview first, and then the ${first}.">
      ${(!callback || table) && html`<${Gallery} at=${at} question=${errorsOf(chosen)} />`}
    <//>`;
}
