// Slices: the table, and the errors of the chosen slice.
function sliceColumns(row) {
  const figures = Object.keys(row).filter((name) => `${name}_low` in row);
  return [
    { ...textColumn("slice"), show: ({ slice, small }) => html`${slice}${small && html` <span class="badge">small</span>`}` },
    ...["count", "groups"].filter((name) => name in row).map((name) => numberColumn(name, name, whole)),
    ...figures.map((name) => ({
      ...textColumn(name),
      show: (one) => html`<${Interval} name=${name} value=${one[name]} low=${one[`${name}_low`]} high=${one[`${name}_high`]} />`,
    })),
  ];
}

function Slices({ at }) {
  const callbacks = named(at.summary, "SliceMetrics");
  const callback = callbacks.includes(at.slicer) ? at.slicer : callbacks[0];
  const table = useView(callback && ["slices", at.run.name, at.number, callback]);
  const [filter, setFilter] = useState("");
  const rows = table?.rows ?? [];
  const chosen = rows.find((row) => (at.slice === "worst" ? !row.small : row.key === at.slice));
  const search = html`<span class="controls">
    ${callbacks.length > 1 && html`<${Picker} label="Callback" value=${callback} options=${callbacks.map((name) => [name, name])} set=${(slicer) => at.go({ slicer })} />`}
    <input type="search" placeholder="Filter slices" value=${filter} onInput=${(event) => setFilter(event.target.value)} />
  </span>`;
  return html`
    <${Panel} title="Slices" action=${callback && search} note=${table?.caption?.replace("In brackets:", at.summary.task === "regression" ? "$&" : "The bars are")}>
      ${!callback ? html`<${Empty}>No SliceMetrics ran in this pass.<//>` : html`<${Answer} of=${table}>${() => html`
        <${Grid} rows=${rows.filter((row) => row.slice.toLowerCase().includes(filter.toLowerCase()))} columns=${sliceColumns(rows[0])}
          chosen=${(row) => row === chosen} onRow=${(row) => at.go({ slice: row === chosen ? null : row.key })} />`}<//>`}
    <//>
    <${Panel} title=${chosen ? `Errors in ${chosen.slice}` : "All errors"} note="Those with a stored preview first, and then the ${at.summary.task === "classification" ? "most confident" : "worst"}.">
      <${Gallery} question=${["errors", at.run.name, at.number, chosen ? callback : "", chosen?.key ?? null]} />
    <//>`;
}
