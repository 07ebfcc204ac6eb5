// A card for each GPU.

const PLOT_SECONDS = { least: 10, most: 180 };
const LONGEST_JOINED_GAP = 5; // seconds. A longer one is a rest, and stays blank.
const MOST_UNFOLDED = 3; // processes
const MOST_CARDS = 4; // with more GPUs, the unused ones are folded
const SHARES = [
  ["arrays", "This notebook's live arrays, at the last cell's end"],
  ["cache", "What its pools keep for reuse, at the last cell's end"],
  ["other", "Other processes, CUDA itself, and what the running cell has added"],
];

function plotSpan(samples) {
  const covered = samples.length ? samples.at(-1)[0] - samples[0][0] : 0;
  return Math.min(Math.max(covered, PLOT_SECONDS.least), PLOT_SECONDS.most);
}

function stretches(samples, key, column) {
  const now = samples.at(-1)?.[0];
  const span = plotSpan(samples);
  const found = [];
  let before = -Infinity;
  for (const [time, readings] of samples) {
    const value = readings[key]?.[column] ?? null;
    if (value === null || now - time > span) continue;
    if (time - before > LONGEST_JOINED_GAP) found.push([]);
    found.at(-1).push([(100 - (100 * (now - time)) / span).toFixed(1), value]);
    before = time;
  }
  return found;
}

function plot(parts) {
  const top = Math.max(100, ...parts.flat().map(([, value]) => value));
  const points = (part) => part.map(([x, value]) => `${x},${(100 - (100 * value) / top).toFixed()}`);
  const line = (part) => `M${points(part).join("L")}h0`;
  const area = (part) => `${line(part)}V100H${part[0][0]}Z`;
  return shape(
    "svg",
    "plot",
    [
      shape("path", "area", [], { d: parts.map(area).join("") }),
      shape("path", "line", [], { d: parts.map(line).join("") }),
    ],
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
  );
}

function readings(gpu, samples) {
  const { percent } = gpu;
  const columns = [
    ["memory", "Mem", "Memory in use", percent === null ? "n/a" : `${percent.toFixed()}%`],
    ["utilization", "Util", "Utilization", gpu.utilization],
    ["temperature", "Temp", "Temperature", gpu.temperature],
    ["power", "Power", "Power", gpu.power],
  ];
  const tile = ([kind, label, title, value], column) =>
    element(
      "div",
      `reading ${kind}`,
      [
        element("span", "label", label),
        element("span", "value", value),
        samples && plot(stretches(samples, gpu.key, column)),
      ],
      { title: samples ? `${title}, over the last ${duration(plotSpan(samples))}` : title },
    );
  return element("div", "readings", columns.map(tile));
}

function memorySplit(gpu) {
  const { percent } = gpu;
  const piece = (kind, width) => element("span", `share ${kind}`, [], { style: `width:${width}%` });
  const pieces = gpu.split.length
    ? gpu.split.map(([, width], position) => piece(SHARES[position][0], width))
    : [piece("other", percent ?? 0)];
  const entry = ([size], position) => {
    const [kind, title] = SHARES[position];
    const key = [element("span", `swatch ${kind}`), element("span", "label", kind)];
    const parts = [element("span", "key", key), element("span", "value", size)];
    return element("span", `entry of-${kind}`, parts, { title });
  };
  return [
    element("div", percent === null ? "meter unknown" : "meter", pieces, { "aria-hidden": "true" }),
    gpu.split.length > 0 && element("div", "legend", gpu.split.map(entry)),
  ];
}

function processList(processes) {
  if (!processes?.length) {
    return element("div", "processes label", processes ? "No processes" : "Processes: n/a");
  }
  const rows = processes.map(([pid, user, command, memory, isThis]) => {
    const title = `Process ${pid}, user ${user}: ${command}${isThis ? " (this notebook)" : ""}`;
    const who = isThis ? [element("span", "own", "this notebook"), ` ${user} ${command}`] : `${user} ${command}`;
    const parts = [element("span", "muted", pid), element("span", "who", who), element("span", "value", memory)];
    return element("div", "process", parts, { title });
  });
  const folded = rows.length > MOST_UNFOLDED ? rows.splice(MOST_UNFOLDED - 1) : [];
  const fold = [element("summary", "", `${folded.length} more`), ...folded];
  return element("div", "processes", [...rows, folded.length > 0 && element("details", "", fold)]);
}

function gpuCard(gpu, samples) {
  const name = gpu.index ? `${gpu.name} (${gpu.index})` : gpu.name;
  return element(
    "div",
    gpu.current ? "gpu current" : "gpu",
    [
      element("div", "gpu-title", [
        element("span", "ordinal", gpu.device),
        gpu.current && element("span", "tag", "current"),
        element("span", "gpu-name", name, { title: name }),
        element("span", "used", gpu.memory, { title: "Memory in use, by all processes" }),
      ]),
      ...memorySplit(gpu),
      readings(gpu, samples),
      processList(gpu.processes),
    ],
    { role: "group", "aria-label": gpu.device },
  );
}

// An engine's cards have no samples, and so no plots.
function gpuSection(gpus, note, samples, streams = []) {
  const isUsed = (gpu) =>
    streams.some(({ device }) => device === gpu.device) || gpu.processes?.some((row) => row.at(-1));
  // Until one is in use, all of them are there to choose from.
  const folds = gpus.length > MOST_CARDS && gpus.some(isUsed);
  const idle = gpus.filter((gpu) => folds && !gpu.current && !isUsed(gpu));
  const grid = (some) =>
    element("div", gpus.length > MOST_CARDS ? "gpus many" : "gpus", some.map((gpu) => gpuCard(gpu, samples)));
  const summary = element("summary", "muted", `${idle.length} more, which this notebook is not using`);
  return element("div", "section", [
    gpus.length > 0 && grid(gpus.filter((gpu) => !idle.includes(gpu))),
    idle.length > 0 && element("details", "unused", [summary, grid(idle)]),
    note && element("div", "muted", note),
  ]);
}
