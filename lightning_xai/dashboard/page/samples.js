// Samples: as a paged gallery, as a stored sheet, and as a card.
const Prediction = ({ right, prediction, confidence, prefix }) =>
  html`<span class=${right ? "right" : "wrong"}>${prefix}→ ${prediction}${confidence != null && html` <small>${fixed(confidence, 2)}</small>`}</span>`;

function Gallery({ question, prefixes = [] }) {
  const [page, setPage] = useState(0);
  useEffect(() => setPage(0), [JSON.stringify(question)]);
  const answer = useView([...question, page]);
  return html`<${Answer} of=${answer}>${({ samples }) => html`
    ${!samples.length && html`<${Empty}>There are none.<//>`}
    <div class="gallery">${samples.map((sample) => html`
      <figure class="sample ${sample.text ? "prose" : ""}">
        ${sample.picture && html`<img src=${source(sample.picture)} alt="" />`}
        ${sample.text && html`<blockquote>${sample.text}</blockquote>`}
        <figcaption>
          <span class="note">id ${sample.id}</span><span>is ${sample.label}</span>
          ${sample.predictions.map((one, index) => html`<${Prediction} ...${one} prefix=${prefixes[index]} />`)}
        </figcaption>
      </figure>`)}
    </div>
    <${Pager} page=${page} of=${answer} set=${setPage} />`}<//>`;
}

function Sheet({ sheet }) {
  if (sheet.x) return html`<${Panel} title=${sheet.title} note=${sheet.y_label}>
    <${Chart} unit x=${sheet.x} ticks=${sheet.x.map((value) => fixed(value, 2))} xLabel=${sheet.x_label} lines=${Object.entries(sheet.lines)} />
  <//>`;
  return html`<${Panel} title=${sheet.title} note=${sheet.note}>
    <div class="scroll"><table class="sheet">
      <thead><tr>${sheet.headings.map((heading) => html`<th>${heading}</th>`)}</tr></thead>
      <tbody>${sheet.rows.map((row) => html`<tr>${row.map((tile) => html`
        <td class=${tile.tone}>
          ${tile.picture && html`<img src=${source(tile.picture)} alt="" />`}
          ${[...tile.lines, tile.badge].map((line) => html`<div>${line}</div>`)}
        </td>`)}</tr>`)}</tbody>
    </table></div>
  <//>`;
}

const Sheets = ({ at, callback }) =>
  Object.entries(at.summary.sheets).filter(([name]) => name.startsWith(`${callback}/`)).map(([, sheet]) => html`<${Sheet} sheet=${sheet} />`);

function Bars({ bars, signed }) {
  const scale = signed ? 50 / Math.max(...bars.map((bar) => Math.abs(bar.value))) : 100;
  const place = ({ value }) => ({ width: `${Math.abs(value) * scale}%`, marginLeft: `${signed ? 50 + Math.min(value, 0) * scale : 0}%` });
  return bars.length > 0 && html`<table class="bars"><tbody>${bars.map((bar) => html`<tr>
    <td>${bar.name}</td>
    <td class="bar"><i class=${signed && (bar.value > 0 ? "for" : "against")} style=${place(bar)} /></td>
    <td class="number">${fixed(bar.value, signed ? 3 : 2)}${bar.error > 0 && html` <small>± ${fixed(bar.error)}</small>`}</td>
  </tr>`)}</tbody></table>`;
}

function Card({ card }) {
  const tint = (shade) => ({ background: `rgb(var(${shade > 0 ? "--for" : "--against"}) / ${0.5 * Math.abs(shade)})` });
  return html`
    ${card.words.length > 0 && html`<p class="words">${card.words.map(([text, shade]) => html`<span style=${tint(shade)}>${text}</span>`)}</p>`}
    ${card.lines.map((line, index) => html`<p class=${index ? "note" : "rule"}>${line}</p>`)}
    <div class="gallery">
      ${card.pictures.map(([caption, picture]) => html`<figure><img src=${source(picture)} alt="" /><figcaption class="note">${caption}</figcaption></figure>`)}
      <${Bars} bars=${card.classes} /><${Bars} bars=${card.bars} signed />
    </div>`;
}
