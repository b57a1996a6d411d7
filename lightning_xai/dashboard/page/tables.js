// Tables: all that one callback has stored for the pass.
function Table({ at, name, only }) {
  const [page, setPage] = useState(0);
  useEffect(() => setPage(0), [name, at.number]);
  const answer = useView(["table", at.run.name, at.number, name, page]);
  const columnsOf = ({ columns, figures }) =>
    columns.flatMap((title, index) => {
      const isEnd = /_(low|high)$/.test(title) && columns.includes(title.replace(/_(low|high)$/, ""));
      if (isEnd || title === "key" || (only && !only.includes(title))) return [];
      const [low, high] = ["low", "high"].map((end) => columns.indexOf(`${title}_${end}`));
      const show = (row) => {
        if (title === "p_value") return pValue(row[index]);
        if (figures[index]) return html`<${Interval} name=${at.summary.task === "regression" && title !== "error_rate" ? "mae" : title} value=${row[index]} low=${row[low]} high=${row[high]} />`;
        return typeof row[index] === "boolean" ? row[index] && "yes" : row[index];
      };
      return [{ title: title.replaceAll("_", " "), value: (row) => row[index], show }];
    });
  return html`<${Answer} of=${answer}>${() => answer.count
    ? html`<${Grid} rows=${answer.cells} columns=${columnsOf(answer)} /><${Pager} page=${page} of=${answer} set=${setPage} />`
    : html`<${Empty}>None.<//>`}<//>`;
}

function Tables({ at }) {
  const owners = [...new Set([...Object.keys(at.summary.tables), ...Object.keys(at.summary.sheets)].map((name) => name.split("/")[0]))];
  const callback = owners.includes(at.tablesOf) ? at.tablesOf : owners[0];
  if (!callback) return html`<${Panel} wide title="Tables"><${Empty}>This pass has none.<//><//>`;
  return html`
    <nav class="chips wide">${owners.map((name) => html`<button aria-pressed=${name === callback} onClick=${() => at.go({ tablesOf: name })}>${name}</button>`)}</nav>
    <${Sheets} at=${at} callback=${callback} />
    ${Object.entries(at.summary.tables).filter(([name]) => name.startsWith(`${callback}/`)).map(([name, caption]) => html`
      <${Panel} key=${name} title=${name.split("/").at(-1).replaceAll("_", " ")} note=${caption}><${Table} at=${at} name=${name} /><//>`)}`;
}
