// Line charts.
import { openPass } from "./place.js";
import { html, useEffect, useRef } from "./preact.js";
import { fixed } from "./text.js";
import { Empty } from "./widgets.js";

const LINE_COLOURS = ["#f57c00", "#2f7de1", "#1a9e6b", "#c2408f", "#8a63d2", "#a08400"];
const CHART_HEIGHT = 190;

// The places among `x` whose names have room.
function roomyTicks(x, name, width) {
  const pixels = width / (x.at(-1) - x[0] || 1);
  const room = 14 + 7 * Math.max(...x.map((value) => String(name(value)).length));
  return x.reduce(
    (kept, value) => (kept.length && (value - kept.at(-1)) * pixels < room ? kept : kept.concat(value)),
    [],
  );
}

function chartOptions({ x, lines, xLabel, ticks, mark, unit }, box) {
  const colour = (name) => getComputedStyle(box).getPropertyValue(name);
  const axis = {
    stroke: colour("--faint"),
    grid: { stroke: colour("--line"), width: 1 },
    ticks: { show: false },
  };
  const name = (value) => ticks[x.indexOf(value)] ?? "";
  const drawMark = ({ ctx, bbox, valToPos }) => {
    ctx.fillStyle = colour("--accent-soft");
    ctx.fillRect(valToPos(x[mark], "x", true) - 4, bbox.top, 8, bbox.height);
  };
  const across = {
    label: xLabel,
    labelSize: 14,
    size: 26,
    labelFont: "12px sans-serif",
    values: (_, at) => at.map(name),
  };
  const legend = (values) => (_, hovered, __, at) => {
    const value = at == null ? values[mark ?? x.length - 1] : hovered;
    return value == null ? "–" : fixed(value);
  };
  return {
    width: box.clientWidth,
    height: CHART_HEIGHT,
    padding: [8, 22, 0, 0],
    cursor: { y: false, drag: { x: false } },
    scales: {
      x: { time: false },
      y: { range: (_, low, high) => (unit ? [0, 1] : [Math.min(low, 0), high > 0 ? 1.08 * high : 1]) },
    },
    axes: [
      { ...axis, ...across, splits: ({ width }) => roomyTicks(x, name, width - 70) },
      { ...axis, size: 46 },
    ],
    series: [
      { label: xLabel, value: (_, value) => name(value ?? x[mark ?? x.length - 1]) },
      ...lines.map(([label, values], index) => ({
        label,
        stroke: LINE_COLOURS[index % LINE_COLOURS.length],
        width: 2,
        spanGaps: true,
        value: legend(values),
      })),
    ],
    hooks: { drawAxes: mark == null ? [] : [drawMark] },
  };
}

// `lines` is [[name, values]]. `ticks` names the x positions; `mark` is the index to point out.
export function Chart(chart) {
  const { x, lines, mark } = chart;
  const box = useRef();
  const pick = useRef();
  pick.current = chart.onPick;
  useEffect(() => {
    const plot = new uPlot(
      chartOptions(chart, box.current),
      [x, ...lines.map(([, values]) => values)],
      box.current,
    );
    plot.over.onclick = () => plot.cursor.idx != null && pick.current?.(plot.cursor.idx);
    const resizing = new ResizeObserver(
      () =>
        box.current?.clientWidth && plot.setSize({ width: box.current.clientWidth, height: CHART_HEIGHT }),
    );
    resizing.observe(box.current);
    return () => {
      resizing.disconnect();
      plot.destroy();
    };
  }, [JSON.stringify([x, lines, mark]), document.documentElement.dataset.theme]);
  return html`<div class="chart" ref=${box} />`;
}

// Several passes of one epoch share the way to the next.
function alongEpochs(epochs) {
  return epochs.map((epoch, index) => {
    const count = epochs.filter((one) => one === epoch).length;
    return epoch + epochs.slice(0, index).filter((one) => one === epoch).length / count;
  });
}

// Scalars over the passes; a click moves the slider. `names` is [[title, scalar's name]], `other` a second run's history.
export function History({ at, names, unit, other }) {
  const histories = other?.scalars
    ? [
        ["A: ", at.history],
        ["B: ", other],
      ]
    : [["", at.history]];
  const places = histories.map(([, { epochs }]) => alongEpochs(epochs));
  const x = [...new Set(places.flat())].sort((a, b) => a - b);
  const lines = histories.flatMap(([prefix, { scalars }], side) =>
    names
      .filter(([, name]) => name in scalars)
      .map(([title, name]) => [
        prefix + title,
        x.map((place) => scalars[name][places[side].indexOf(place)] ?? null),
      ]),
  );
  if (!lines.length) return html`<${Empty}>This needs a second pass.<//>`;
  const { numbers, epochs } = at.history;
  const mark = x.indexOf(places[0][numbers.indexOf(at.pass.number)]);
  const pick = (index) => {
    const own = places[0].indexOf(x[index]);
    if (own >= 0) openPass(at, numbers[own], epochs[own]);
  };
  return html`<${Chart} x=${x} ticks=${x.map((place) => String(Math.floor(place)))} xLabel="epoch" lines=${lines} unit=${unit} mark=${mark < 0 ? null : mark} onPick=${pick} />`;
}
