// Pieces that several views use. Preact sets users' text as text, and nothing here sets HTML.
const LINE_COLOURS = ["#f57c00", "#2f7de1", "#1a9e6b", "#c2408f", "#8a63d2", "#a08400"];
const IN_UNITS = /^(mae|rmse|bias|spread)/; // figures that are no shares, however small

function Panel({ title, note, action, wide, children }) {
  return html`<section class="panel ${wide ? "wide" : ""}">
    <header><h2>${title}</h2>${action}</header>
    ${note && html`<p class="note">${note}</p>`}${children}
  </section>`;
}

const Empty = ({ children }) => html`<p class="empty">${children}</p>`;

// Shows `children(answer)` once the answer is there.
function Answer({ of, children }) {
  if (!of) return html`<${Empty}>Loading…<//>`;
  if (of.error) return html`<p class="empty error" role="alert">${of.error}</p>`;
  return html`<div aria-busy=${of.stale}>${children(of)}</div>`;
}

function Picker({ label, value, options, set }) {
  const chosen = options.findIndex(([option]) => option === value);
  return html`<label class="field">${label}
    <select aria-label=${label} onChange=${(event) => set(options[event.target.selectedIndex][0])}>
      ${options.map(([, text], index) => html`<option selected=${index === chosen}>${text}</option>`)}
    </select>
  </label>`;
}

function Pager({ page, of, set }) {
  const last = Math.ceil(of.count / of.size) - 1;
  if (last < 1) return null;
  return html`<p class="pager">
    <button disabled=${page === 0} onClick=${() => set(page - 1)}>Previous</button>
    ${whole(page * of.size + 1)}–${whole(Math.min((page + 1) * of.size, of.count))} of ${whole(of.count)}
    <button disabled=${page >= last} onClick=${() => set(page + 1)}>Next</button>
  </p>`;
}

function Interval({ value, low, high, name }) {
  if (value == null) return html`<span class="note">undefined</span>`;
  const percent = (share) => `${100 * share}%`;
  const drawn = low != null && low >= 0 && high != null && high <= 1 && !IN_UNITS.test(name);
  return html`<span class="interval" title=${low != null && `${fixed(low)} to ${fixed(high)}`}>
    ${fixed(value)}${!drawn && low != null && html` <span class="note">(${fixed(low)} to ${fixed(high)})</span>`}
    ${drawn && html`<span class="track">
      <i style=${{ left: percent(low), width: percent(high - low) }} /><b style=${{ left: percent(value) }} />
    </span>`}
  </span>`;
}

// A column is { title, value(row), show(row), number }. Undefined values sort last in both directions.
function Grid({ rows, columns, onRow, chosen }) {
  const [[by, sign], setOrder] = useState([null, 1]);
  const [shown, setShown] = useState(100);
  const value = columns.find((column) => column.title === by)?.value;
  const compare = (a, b) =>
    (a == null) - (b == null) || sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  const sorted = value ? [...rows].sort((a, b) => compare(value(a), value(b))) : rows;
  return html`<div class="scroll"><table class="grid">
    <thead><tr>${columns.map(({ title, number }) => html`
      <th class=${number && "number"} aria-sort=${title === by && (sign > 0 ? "ascending" : "descending")}>
        <button onClick=${() => setOrder([title, title === by ? -sign : 1])}>${title}</button>
      </th>`)}</tr></thead>
    <tbody>${sorted.slice(0, shown).map((row) => html`
      <tr class="${onRow ? "link" : ""} ${chosen?.(row) ? "chosen" : ""}" tabindex=${onRow && 0}
        onClick=${() => onRow?.(row)} onKeyDown=${(event) => event.key === "Enter" && onRow?.(row)}>
        ${columns.map((column) => html`<td class=${column.number && "number"}>${(column.show ?? column.value)(row)}</td>`)}
      </tr>`)}</tbody>
  </table></div>
  ${rows.length > shown && html`<p class="pager"><button onClick=${() => setShown(2 * shown)}>Show more of ${whole(rows.length)}</button></p>`}`;
}

const textColumn = (title, name = title) => ({ title, value: (row) => row[name] });
const numberColumn = (title, name, format) => ({ title, number: true, value: (row) => row[name], show: (row) => format(row[name]) });

// `lines` is [[name, values]]. `ticks` names the x positions; `mark` is the index to point out.
function Chart({ x, lines, xLabel, ticks, mark, onPick, unit }) {
  const box = useRef();
  const theme = document.documentElement.dataset.theme;
  useEffect(() => {
    const colour = (name) => getComputedStyle(box.current).getPropertyValue(name);
    const axis = { stroke: colour("--faint"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
    const name = (value) => (ticks ? ticks[x.indexOf(value)] : value) ?? "";
    const drawMark = ({ ctx, bbox, valToPos }) => {
      ctx.fillStyle = colour("--accent-soft");
      ctx.fillRect(valToPos(x[mark], "x", true) - 4, bbox.top, 8, bbox.height);
    };
    const plot = new uPlot({
      width: box.current.clientWidth,
      height: 190,
      padding: [8, 22, 0, 0],
      cursor: { y: false, drag: { x: false } },
      scales: { x: { time: false }, y: { range: (_, low, high) => (unit ? [0, 1] : [Math.min(low, 0), high > 0 ? 1.08 * high : 1]) } },
      axes: [{ ...axis, label: xLabel, labelSize: 14, size: 26, labelFont: "12px sans-serif", values: (_, at) => at.map(name), splits: () => x.filter((_, i) => i % Math.ceil(x.length / 12) === 0) }, { ...axis, size: 46 }],
      series: [
        { label: xLabel, value: (_, value) => name(value ?? x[mark ?? x.length - 1]) },
        ...lines.map(([label, values], index) => ({
          label,
          stroke: LINE_COLOURS[index % LINE_COLOURS.length],
          width: 2,
          spanGaps: true,
          value: (_, value, __, at) => ((value = at == null ? values[mark ?? x.length - 1] : value) == null ? "–" : fixed(value)),
        })),
      ],
      hooks: { drawAxes: mark == null ? [] : [drawMark] },
    }, [x, ...lines.map(([, values]) => values)], box.current);
    if (onPick) plot.over.onclick = () => plot.cursor.idx != null && onPick(plot.cursor.idx);
    const resizing = new ResizeObserver(() => box.current?.clientWidth && plot.setSize({ width: box.current.clientWidth, height: 190 }));
    resizing.observe(box.current);
    return () => (resizing.disconnect(), plot.destroy());
  }, [JSON.stringify([x, lines, mark]), theme]);
  return html`<div class="chart" ref=${box} />`;
}

// Scalars over the passes. `names` is [[title, scalar's name]]; a click moves the slider.
function History({ at, names, unit }) {
  const { numbers, epochs, scalars } = at.history;
  const lines = names.filter(([, name]) => name in scalars).map(([title, name]) => [title, scalars[name]]);
  if (!lines.length) return html`<${Empty}>This needs a second pass.<//>`;
  const mark = numbers.indexOf(at.number);
  return html`<${Chart} x=${numbers.map((_, index) => index)} ticks=${epochs.map(String)} xLabel="epoch" lines=${lines}
    unit=${unit} mark=${mark < 0 ? null : mark} onPick=${(index) => at.go({ number: numbers[index] })} />`;
}
