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

// Each part is redrawn only when its own input changes, so a message can be selected and copied.
const PARTS = [
  [header, (words, paused) => ({ device: words.device, paused })],
  [gpuSection, (words) => ({ gpus: words.gpus, note: words.gpu_note })],
  [streamSection, (words) => words.streams],
  [errorSection, (words) => words.error],
];

function render({ model, el }) {
  const root = element("div", "panel", PARTS.map(() => element("div", "section")));
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  root.setAttribute("role", "region");
  root.setAttribute("aria-label", "GPU status");
  const drawn = [];

  function draw() {
    PARTS.forEach(([build, select], position) => {
      const input = select(model.get("_words"), model.get("_paused"));
      const key = JSON.stringify(input);
      if (drawn[position] === key) return;
      drawn[position] = key;
      root.children[position].replaceWith(build(input));
    });
  }

  draw();
  el.classList.add("gpumagic-host");
  el.append(root);
  const events = ["change:_words", "change:_paused"];
  events.forEach((event) => model.on(event, draw));
  return () => events.forEach((event) => model.off(event, draw));
}

export default { render };
