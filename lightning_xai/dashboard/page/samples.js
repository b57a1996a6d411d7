// Samples: as a paged gallery, as a stored sheet, and as a card.
const Prediction = ({ right, prediction, confidence, prefix }) =>
  html`<span class=${right != null && (right ? "right" : "wrong")}>${prefix}→ ${prediction}${confidence != null && html` <small>${fixed(confidence, 2)}</small>`}</span>`;

function Gallery({ question, prefixes = [] }) {
  const [page, setPage] = useState(0);
  useEffect(() => setPage(0), [JSON.stringify(question)]);
  const answer = useView([...question, page]);
  return html`<${Answer} of=${answer}>${({ samples }) => html`
    ${!samples.length && html`<${Empty}>There are none.<//>`}
    <div class="gallery">${samples.map((sample) => html`
      <figure class="sample ${sample.text ? "prose" : ""}">
        ${[sample.picture, sample.map].map((picture) => picture && html`<img src=${source(picture)} alt="" />`)}
        ${sample.text && html`<blockquote>${sample.text}</blockquote>`}
        <figcaption>
          <span class="note">id ${sample.id}</span><span>${sample.label}</span>
          ${sample.predictions.map((one, index) => html`<${Prediction} ...${one} prefix=${prefixes[index]} />`)}
        </figcaption>
      </figure>`)}
    </div>
    <${Pager} page=${page} of=${answer} set=${setPage} />`}<//>`;
}

function Scatter({ plot }) {
  const [width, height, left, bottom] = [520, 260, 64, 40];
  const range = (values) => [Math.min(...values), Math.max(...values)];
  const [xs, ys] = [range(plot.x), range([...plot.y, ...range(plot.x).map((x) => plot.slope * x)])];
  const across = (x) => left + ((x - xs[0]) / (xs[1] - xs[0] || 1)) * (width - left - 24);
  const up = (y) => height - bottom - ((y - ys[0]) / (ys[1] - ys[0] || 1)) * (height - bottom - 10);
  const ticks = ([low, high]) => [0, 0.25, 0.5, 0.75, 1].map((share) => low + share * (high - low));
  return html`<svg class="scatter" viewBox="0 0 ${width} ${height}" role="img" aria-label=${plot.title}>
    ${plot.x.map((x, index) => html`<circle cx=${across(x)} cy=${up(plot.y[index])} r="2.2" />`)}
    <line x1=${across(xs[0])} y1=${up(plot.slope * xs[0])} x2=${across(xs[1])} y2=${up(plot.slope * xs[1])} />
    ${ticks(xs).map((x) => html`<text x=${across(x)} y=${height - 24} text-anchor="middle">${+x.toPrecision(3)}</text>`)}
    ${ticks(ys).map((y) => html`<text x=${left - 8} y=${up(y) + 4} text-anchor="end">${+y.toPrecision(3)}</text>`)}
    <text x=${(width + left) / 2} y=${height - 4} text-anchor="middle">${plot.x_label}</text>
  </svg>`;
}

function Swarm({ plot }) {
  const [width, left, step] = [560, 150, 26];
  const height = step * plot.features.length + 24;
  const reach = Math.max(...plot.points.flat().map(([value]) => Math.abs(value))) || 1;
  const across = (value) => left + ((value / reach + 1) / 2) * (width - left - 24);
  const colour = (level) => (level == null ? "grey" : `color-mix(in oklch, #f57c00 ${100 * level}%, #2f7de1)`);
  return html`<svg class="scatter" viewBox="0 0 ${width} ${height}" role="img" aria-label=${plot.title}>
    <line x1=${across(0)} x2=${across(0)} y1="0" y2=${height - 24} />
    ${plot.features.map((name, row) => html`
      <text x=${left - 10} y=${step * (row + 0.65)} text-anchor="end"><title>${name}</title>${name.length > 22 ? `${name.slice(0, 21)}…` : name}</text>
      ${plot.points[row].map(([value, offset, level]) => html`<circle cx=${across(value)} cy=${step * (row + 0.5 + 0.4 * offset)} r="2.4" style=${{ fill: colour(level), opacity: 0.85 }} />`)}`)}
    ${[-1, -0.5, 0, 0.5, 1].map((share) => html`<text x=${across(share * reach)} y=${height - 6} text-anchor="middle">${+(share * reach).toPrecision(2)}</text>`)}
  </svg>`;
}

function Sheet({ sheet }) {
  if (sheet.points) return html`<${Panel} title=${sheet.title} note="A point per sample. Orange is a high value of the feature, blue a low one, and grey has no order."><${Swarm} plot=${sheet} /><//>`;
  if (sheet.slope != null) return html`<${Panel} title=${sheet.title} note=${sheet.y_label}>${sheet.x.length > 0 && html`<${Scatter} plot=${sheet} />`}<//>`;
  if (sheet.x) return html`<${Panel} title=${sheet.title} note=${sheet.y_label}>
    <${Chart} unit=${sheet.shares ?? true} x=${sheet.x} ticks=${sheet.x_ticks ?? sheet.x.map((value) => fixed(value, 2))} xLabel=${sheet.x_label} lines=${Object.entries(sheet.lines)} />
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
