// A table that sorts. A column is { title, value(row), show(row), kind }; `kind` is a class of its cells.
import { html, useState } from "./preact.js";
import { inOrder, whole } from "./text.js";
import { linkTo } from "./widgets.js";

const FIRST_ROWS = 100;

export const textColumn = (title, name = title) => ({ title, kind: "name", value: (row) => row[name] });
export const numberColumn = (title, name, format) => ({
  title,
  kind: "number",
  value: (row) => row[name],
  show: (row) => format(row[name]),
});

// Undefined values come last in both directions.
function sorted(rows, value, sign) {
  const compare = (a, b) =>
    a == null || b == null
      ? (a == null) - (b == null)
      : sign * (typeof a === "string" ? inOrder(a, b) : a - b);
  return [...rows].sort((a, b) => compare(value(a), value(b)));
}

// `onRow(row)` returns a row's action. With `onOrder`, the rows come sorted.
export function Grid({ rows, columns, onRow, chosen, onOrder }) {
  const [[by, sign], setOrder] = useState([null, 1]);
  const [shown, setShown] = useState(FIRST_ROWS);
  const value = !onOrder && columns.find((column) => column.title === by)?.value;
  const order = (column) => {
    const next = column.title === by ? -sign : 1;
    setOrder([column.title, next]);
    onOrder?.(column, next < 0);
  };
  return html`<div class="scroll"><table class="grid">
    <thead><tr>${columns.map(
      (column) => html`
      <th class=${column.kind} aria-sort=${column.title === by && (sign > 0 ? "ascending" : "descending")}>
        <button onClick=${() => order(column)}>${column.title}</button>
      </th>`,
    )}</tr></thead>
    <tbody>${(value ? sorted(rows, value, sign) : rows).slice(0, shown).map(
      (row) => html`
      <tr class=${chosen?.(row) && "chosen"} ...${linkTo(onRow?.(row))}>
        ${columns.map((column) => html`<td class=${column.kind}>${(column.show ?? column.value)(row)}</td>`)}
      </tr>`,
    )}</tbody>
  </table></div>
  ${rows.length > shown && html`<p class="pager"><button onClick=${() => setShown(2 * shown)}>Show more of ${whole(rows.length)}</button></p>`}`;
}
