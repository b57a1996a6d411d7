// The confusion matrix, and the samples of the chosen cell.
import { Gallery } from "./gallery.js";
import { html } from "./preact.js";
import { canAsk } from "./report.js";
import { useView } from "./server.js";
import { go, store } from "./store.js";
import { whole } from "./text.js";
import { Answer, Empty, linkTo, Panel } from "./widgets.js";

function Matrix({ matrix, questionOf, chosen }) {
  const { classes, names, counts, sizes } = matrix;
  const cell = (row, column) => {
    const [count, key] = [counts[row][column], `${classes[row]},${classes[column]}`];
    const share = count / (sizes[row] || 1);
    const background = `rgb(var(${row === column ? "--heat" : "--for"}) / ${0.75 * share ** 0.6})`;
    const open = count > 0 && canAsk([...questionOf(key), 0]) && (() => go({ confusion: key }));
    return html`<td class=${key === chosen && "picked"} style=${{ background }} ...${linkTo(open)}
      title="${names[row]} taken for ${names[column]}: ${whole(count)} of ${whole(sizes[row])}">${count ? whole(count) : ""}</td>`;
  };
  return html`<div class="scroll"><table class="matrix">
    <thead><tr><td />${names.map((name) => html`<th title=${name}><span>${name}</span></th>`)}</tr></thead>
    <tbody>${names.map((name, row) => html`<tr><th title=${name}>${name}</th>${names.map((_, column) => cell(row, column))}</tr>`)}</tbody>
  </table></div>`;
}

// The cell that the address names, or else the most frequent confusion.
function chosenCell({ classes, names, counts }) {
  const cells = counts.flatMap((own, row) =>
    own.map((count, column) => ({
      key: `${classes[row]},${classes[column]}`,
      row,
      column,
      errors: row === column ? 0 : count,
    })),
  );
  const cell =
    cells.find(({ key }) => key === store.view.confusion) ??
    cells.reduce((best, one) => (one.errors > best.errors ? one : best));
  const outcome = cell.row === cell.column ? "predicted right" : `taken for ${names[cell.column]}`;
  return { key: cell.key, title: `${names[cell.row]} ${outcome}` };
}

export function Confusions({ at }) {
  const here = [at.run.name, at.pass.number];
  const matrix = useView(["confusions", ...here]);
  const questionOf = (key) => ["confused", ...here, ...key.split(",").map(Number)];
  const cell = matrix?.counts && chosenCell(matrix);
  if (matrix && !matrix.error && !matrix.counts)
    return html`<${Panel} wide title="Confusions">
    <${Empty}>The matrix is for a classifier's labelled samples. Tables has the errors of other tasks.<//>
  <//>`;
  const some =
    matrix?.all > matrix?.classes?.length
      ? ` These ${matrix.classes.length} of ${whole(matrix.all)} classes have the most frequent confusions.`
      : "";
  return html`
    <${Panel} title="Confusions" note="A row per true class and a column per prediction, shaded by the share of the row.${some}">
      <${Answer} of=${matrix}>${() => html`<${Matrix} matrix=${matrix} questionOf=${questionOf} chosen=${cell.key} />`}<//>
    <//>
    ${cell && html`<${Panel} title=${cell.title}><${Gallery} at=${at} question=${questionOf(cell.key)} /><//>`}`;
}
