// The streams, each with its row of the timeline.

const NARROWEST_BURST = 50; // pixels: room for a cell's label
const GAP = 7;
const SHORTEST_WAIT = 0.05; // seconds. A start is noticed a little after it happens.

// Cells take moments, and the pauses between them take minutes, so the pauses are cut out.
// A burst is a stretch in which some cell ran. Inside one, time is to scale.
function burstsOf(bars) {
  const bursts = [];
  for (const bar of [...bars].sort((a, b) => a.queued - b.queued)) {
    const last = bursts.at(-1);
    if (last && bar.queued < last.end) {
      last.end = Math.max(last.end, bar.end);
      last.bars.push(bar);
    } else bursts.push({ start: bar.queued, end: bar.end, bars: [bar] });
  }
  return bursts;
}

// The newest bursts that fit, each with its place in percent.
function layOut(bars, width) {
  const least = ({ bars }) => {
    const cells = new Set(bars.map((bar) => bar.cell)).size;
    return Math.min(NARROWEST_BURST * cells, width * 0.4) + GAP;
  };
  const bursts = [];
  let spare = width + GAP;
  for (const burst of burstsOf(bars).reverse()) {
    if (bursts.length && least(burst) > spare) break;
    spare -= least(burst);
    bursts.unshift(burst);
  }
  const total = Math.max(bursts.reduce((sum, { start, end }) => sum + end - start, 0), 1);
  let left = 0;
  for (const burst of bursts) {
    const length = burst.end - burst.start;
    const [from, pixels] = [left, least(burst) - GAP + (Math.max(spare, 0) * length) / total];
    const at = (time, instant) => from + pixels * (length ? (time - burst.start) / length : instant);
    burst.pixels = (start, end) => at(end, 1) - at(start, 0);
    burst.style = (start, end) =>
      `--left:${((100 * at(start, 0)) / width).toFixed(2)}%;` +
      `--width:${((100 * burst.pixels(start, end)) / width).toFixed(2)}%`;
    left += pixels + GAP;
  }
  return bursts;
}

// The stretches in which different cells are known to have run at once.
function overlapsOf({ bars }) {
  const edges = [...new Set(bars.flatMap((bar) => [bar.start, bar.end]))].sort((a, b) => a - b);
  const found = [];
  edges.slice(1).forEach((end, position) => {
    const start = edges[position];
    const running = bars.filter((bar) => bar.start <= start && bar.end >= end && !bar.isBound);
    if (new Set(running.map((bar) => bar.cell)).size < 2) return;
    if (start - found.at(-1)?.[1] < SHORTEST_WAIT) found.at(-1)[1] = end;
    else found.push([start, end]);
  });
  return found;
}

// The outcomes of work that did not finish, but has no report of its own.
const LOST = {
  killed: "killed by a fault",
  "never ran": "never ran, because of an earlier fault",
  unconfirmed: "ended without its last mark, so it may have faulted",
};

// Returns a bar's style, and its state in words.
function stateOf({ outcome, phase }) {
  if (outcome === "failed") return ["failed", "failed"];
  if (outcome in LOST) return ["lost", LOST[outcome]];
  if (phase === "quiet") return ["stopped", "no longer running"];
  if (!outcome) return [phase, phase];
  // An exception that is no device's error has no report, so it must not look like one.
  const style = phase === "done" ? "stopped" : phase;
  return [style, `${style} (the cell raised ${outcome})`];
}

// Work that has died may have done so long before that was noticed.
function lengthOf({ start, end }, isBound) {
  return isBound ? `≤ ${duration(end - start).replace("<", "")}` : duration(end - start);
}

function barNodes(bar, burst) {
  const cell = bar.cell === null ? "cell" : `In[${bar.cell}]`;
  const [state, words] = stateOf(bar);
  const took = lengthOf(bar, bar.isBound);
  const when = bar.phase === "running" && !bar.isBound ? `, unfinished after ${took}` : `, ${took}`;
  const title = `${cell}: ${words}${bar.outcome === "never ran" ? "" : when}`;
  const room = burst.pixels(bar.start, bar.end);
  const waited = bar.start - bar.queued > SHORTEST_WAIT;
  const reason = room > 100 + 4 * bar.outcome.length ? ` ${bar.outcome}` : "";
  const isMarked = state === "failed" || state === "lost";
  const label = isMarked ? `✕ ${cell}${reason}` : room > 36 && cell + reason;
  const time = room > 92 + 9 * bar.outcome.length && element("span", "took", took);
  return [
    waited &&
      element("span", "wait", [], {
        style: burst.style(bar.queued, bar.start),
        title: `${cell} waited ${lengthOf({ start: bar.queued, end: bar.start }, bar.outcome === "never ran")}`,
      }),
    state !== "waiting" &&
      element("span", `bar ${state}`, [label, time], {
        style: burst.style(bar.start, bar.end),
        role: "img",
        title,
        "aria-label": title,
      }),
  ];
}

function track(row, bursts) {
  const nodes = bursts.flatMap((burst) => [
    ...burst.overlaps.map((span) => element("span", "band", [], { style: burst.style(...span) })),
    ...burst.bars.filter((bar) => bar.row === row).flatMap((bar) => barNodes(bar, burst)),
  ]);
  return element("div", "track", nodes, { role: "cell" });
}

function axis(bursts) {
  const nodes = bursts.flatMap((burst) => {
    const overlap = burst.overlaps.reduce((sum, [start, end]) => sum + end - start, 0);
    const wide = burst.pixels(burst.start, burst.end) > 150;
    const length = lengthOf(burst, burst.bars.some((bar) => bar.isBound));
    const text = overlap ? (wide ? `${length}, ${duration(overlap)} overlap` : "overlap") : length;
    return element("span", "tick", text, { style: burst.style(burst.start, burst.end) });
  });
  const attributes = { role: "columnheader", title: "Timeline. Pauses between cells are cut out." };
  return element("div", "axis", nodes.length ? nodes : "No cell has run on it yet.", attributes);
}

function streamRow(stream, bars) {
  const cell = (classes, content, more) => element("span", classes, content, { role: "cell", ...more });
  const state = element("span", "state", [element("span", "dot"), stream.state]);
  return element(
    "div",
    `stream ${stream.state}`,
    [
      cell("stream-name", stream.name, { title: stream.name }),
      cell("muted", stream.device),
      cell(stream.priority === "high" ? "priority high" : "priority muted", stream.priority, { title: `${stream.priority} priority` }),
      cell("doing", [state, element("span", "work", stream.work)], { title: stream.work }),
      bars,
    ],
    { role: "row" },
  );
}

// An engine's streams have no bars.
function streamSection(streams, bars, width) {
  if (streams.length === 0) return emptySection("Streams", "none in use");
  const bursts = bars && layOut(bars, width);
  bursts?.forEach((burst) => (burst.overlaps = overlapsOf(burst)));
  const titles = ["Stream", "Device", "Priority", "State"].map((title, position) =>
    element("span", position ? "label" : "heading", title, { role: "columnheader" }),
  );
  const head = element("div", "columns", [...titles, bursts && axis(bursts)], { role: "row" });
  const rows = streams.map((stream, row) => streamRow(stream, bursts && track(row, bursts)));
  const attributes = { role: "table", "aria-label": "Streams", tabindex: "0" };
  return element("div", bursts ? "streams timed" : "streams", [head, ...rows], attributes);
}
