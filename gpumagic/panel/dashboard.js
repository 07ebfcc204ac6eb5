// Draws the words that monitor/wording.py makes. They reach the page as text, never as markup.

function element(tag, classes, content = []) {
  const node = document.createElement(tag);
  node.className = classes.split(" ").map((name) => `gpumagic-${name}`).join(" ");
  if (typeof content === "string") node.textContent = content;
  else node.append(...content.filter(Boolean));
  return node;
}

function header({ device, paused }) {
  return element("div", "header", [
    element("span", "brand", "gpumagic"),
    paused && element("span", "paused", paused),
    element("span", "current-device", [
      element("span", "muted", "Current device"),
      element("span", "device", device),
    ]),
  ]);
}

function gauge(label, { text, percent }) {
  const fill = element("div", "fill");
  fill.style.width = `${percent ?? 0}%`;
  const track = element("div", percent === null ? "track unknown" : "track", [fill]);
  track.setAttribute("aria-hidden", "true");
  return element("div", `gauge ${label.toLowerCase()}`, [
    element("span", "muted", label),
    element("span", "value", text),
    track,
  ]);
}

function gpuCard(gpu) {
  return element("div", gpu.current ? "gpu current" : "gpu", [
    element("div", "gpu-title", [
      element("span", "ordinal", gpu.device),
      gpu.index && element("span", "muted", gpu.index),
      gpu.current && element("span", "tag", "current"),
    ]),
    element("div", "gpu-name", gpu.name),
    gauge("Memory", gpu.memory),
    gauge("Utilization", gpu.utilization),
  ]);
}

function gpuSection({ gpus, note }) {
  return element("div", "section", [
    gpus.length > 0 && element("div", "gpus", gpus.map(gpuCard)),
    note && element("div", "muted", note),
  ]);
}

function streamRow(stream) {
  return element("div", `stream ${stream.state}`, [
    element("span", "dot"),
    element("span", "stream-name", stream.name),
    element("span", "muted", stream.device),
    stream.priority !== "normal" && element("span", "muted", `${stream.priority} priority`),
    element("span", "state", stream.state),
  ]);
}

function emptySection(title, text) {
  return element("div", "empty", [element("span", "heading", title), element("span", "muted", text)]);
}

function streamSection(streams) {
  if (streams.length === 0) return emptySection("Streams", "none in use");
  return element("div", "section", [
    element("div", "heading", "Streams"),
    element("div", "streams", streams.map(streamRow)),
  ]);
}

function errorSection(error) {
  if (!error) return emptySection("Last error", "none recorded");
  const [headline = "", ...stack] = error.messages;
  return element("div", "section", [
    element("div", "error-title", [
      element("span", "heading", error.title),
      element("span", error.fatal ? "verdict fatal" : "verdict", error.verdict),
    ]),
    element("div", "error", [
      element("div", "message headline", headline),
      ...stack.map((line) => element("div", "message", line)),
      ...error.notes.map((line) => element("div", "note", line)),
    ]),
  ]);
}

function engineHeader({ title, place, state, problem, device }) {
  return element("div", "header", [
    element("span", "heading", title),
    place && element("span", "muted", place),
    element("span", `engine-state ${state}`, state),
    device && element("span", "current-device", [
      element("span", "muted", "Current device"),
      element("span", "device", device),
    ]),
    problem && element("div", "problem", problem),
  ]);
}

// A part is a function that builds a node, and its input.
function readingParts(words) {
  return [
    [gpuSection, { gpus: words.gpus, note: words.gpu_note }],
    [streamSection, words.streams],
    [errorSection, words.error],
  ];
}

function engineParts({ status, ...engine }) {
  const head = [engineHeader, { ...engine, device: status?.device }];
  return [head, ...(status ? readingParts(status) : [])];
}

const drawn = new WeakMap();

// Each part is redrawn only when its own input changes, so a message can be selected and copied.
function drawParts(parent, parts) {
  parts.forEach(([build, input], position) => {
    const key = build.name + JSON.stringify(input);
    const old = parent.children[position];
    if (old && drawn.get(old) === key) return;
    const node = build(input);
    drawn.set(node, key);
    if (old) old.replaceWith(node);
    else parent.append(node);
  });
  while (parent.children.length > parts.length) parent.lastChild.remove();
}

function drawEngines(list, engines) {
  engines.forEach((engine, position) => {
    const box = list.children[position] ?? list.appendChild(element("div", "engine"));
    box.classList.toggle("gpumagic-stale", engine.state !== "live");
    drawParts(box, engineParts(engine));
  });
  while (list.children.length > engines.length) list.lastChild.remove();
}

function clusterHeading(summary) {
  return emptySection("Engines", summary);
}

function render({ model, el }) {
  const own = element("div", "own");
  const engines = element("div", "engines");
  const root = element("div", "panel", [own, engines]);
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  root.setAttribute("role", "region");
  root.setAttribute("aria-label", "GPU status");

  function draw() {
    const words = model.get("_words");
    drawParts(own, [
      [header, { device: words.device, paused: model.get("_paused") }],
      ...readingParts(words),
      ...(words.cluster ? [[clusterHeading, words.cluster.summary]] : []),
    ]);
    drawEngines(engines, words.cluster?.engines ?? []);
  }

  draw();
  el.classList.add("gpumagic-host");
  el.append(root);
  const events = ["change:_words", "change:_paused"];
  events.forEach((event) => model.on(event, draw));
  return () => events.forEach((event) => model.off(event, draw));
}

export default { render };
