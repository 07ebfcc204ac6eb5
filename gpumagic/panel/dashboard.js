// The whole panel: its buttons, its errors, and its talk with the kernel.

const KEPT_SAMPLES = 180;
const REPORT_INTERVAL = 10_000; // milliseconds
const SLOW_ANSWER = 600;
const BUTTONS = {
  sync: ["Sync", "Wait for all queued work, as %gpu sync does"],
  free: ["Free memory", "Release the memory that no variable holds, as %gpu free does"],
  clear: ["Clear error", "Forget the recorded errors"],
  freeze: ["Freeze", "Replace the panel with static HTML"],
};
const TRAITS = (
  "device gpus gpu_note sample streams work bars now error earlier dead engines " +
  "cell_running outcome paused ended"
).split(" ");

const newId = () => Math.random().toString(36).slice(2);

function emptySection(title, text) {
  return element("div", "row", [element("span", "heading", title), element("span", "muted", text)]);
}

function currentDevice(device) {
  return element("span", "row", [
    element("span", "muted", "Current device"),
    element("span", "device", device),
  ]);
}

function header(state, presses, samples) {
  const button = ([action, [label, title]]) => {
    const queued = presses.some((press) => press.action === action);
    const useless = action === "clear" && !state.error;
    // Unlike `disabled`, this leaves the keyboard's focus where it is.
    return element("button", queued ? "button queued" : "button", label, {
      type: "button",
      title,
      "data-action": action,
      "aria-disabled": queued || useless,
    });
  };
  return element("div", "header", [
    element("span", "brand", "gpumagic"),
    currentDevice(state.device),
    element("span", "label span", state.sample && `plots: last ${duration(plotSpan(samples))}`),
    element("span", "paused", state.paused),
    !state.ended && element("div", "buttons", Object.entries(BUTTONS).map(button)),
  ]);
}

function notice(state, presses, outcome) {
  let [kind, text] = outcome ? [outcome.failed ? "bad" : "", outcome.text] : ["", ""];
  if (presses.length) {
    const names = presses.map(({ action }) => BUTTONS[action][0]).join(" and ");
    // A cell that holds the GIL can keep the kernel from saying that it is running.
    const slow = presses[0].slow ? " If a cell is running, it will act when the cell ends." : "";
    kind = "";
    text = state.cell_running ? `${names} will act when the cell ends.` : `${names}…${slow}`;
  }
  return element("div", `notice ${kind}`, !state.ended && text, { role: "status" });
}

function errorBox(error) {
  const [headline = "", ...stack] = error.messages;
  return element("div", "error", [
    element("div", "error-title", [
      element("span", "heading", error.title),
      element("span", error.fatal ? "verdict fatal" : "verdict", error.verdict),
    ]),
    element("div", "message headline", headline),
    ...stack.map((line) => element("div", "message", line)),
    ...error.notes.map((line) => element("div", "note", line)),
  ]);
}

function errorSection(error, earlier = [], dead = false) {
  if (!error) {
    return emptySection("Last error", dead ? "cleared, but CUDA needs a restart" : "none recorded");
  }
  return element("div", "section", [
    element("div", "last", errorBox(error)),
    earlier.length > 0 &&
      element("details", "earlier", [
        element("summary", "", `Earlier errors (${earlier.length})`),
        ...earlier.map(errorBox),
      ]),
  ]);
}

function engineBox({ title, place, state, problem, status }) {
  return element("div", state === "live" ? "engine" : "engine stale", [
    element("div", "header", [
      element("span", "heading", title),
      place && element("span", "muted", place),
      element("span", `engine-state ${state}`, state),
      status && currentDevice(status.device),
      problem && element("div", "problem", problem),
    ]),
    status && gpuSection(status.gpus, status.gpu_note),
    status && streamSection(status.streams),
    status && errorSection(status.error),
  ]);
}

function readingParts(state, samples, trackWidth) {
  const streams = state.streams.map(([name, device, priority], row) => {
    const [doing, work] = state.work[row] ?? ["idle", ""];
    return { name, device, priority, state: doing, work };
  });
  const bars = state.bars.map(([row, cell, queued, start, end, failed]) => {
    return { row, cell, queued, start, end: end ?? state.now, failed, running: end === null };
  });
  const cluster = state.engines;
  return [
    gpuSection(state.gpus, state.gpu_note, samples),
    streamSection(streams, bars, trackWidth),
    errorSection(state.error, state.earlier, state.dead),
    ...(cluster ? [emptySection("Engines", cluster.summary), ...cluster.engines.map(engineBox)] : []),
  ];
}

// Tells the kernel whether this view is in sight. Returns what ends that.
function reportSight(model, root, onChange) {
  const view = newId();
  let onScreen = false;
  const inSight = () => onScreen && !document.hidden;
  const send = (state) => model.get("_ended") || model.send({ view, state });
  let reported = 0;
  const report = () => {
    reported = Date.now();
    send(inSight() ? "visible" : "hidden");
  };
  const leave = () => send("gone");
  // Reports would only pile up behind a running cell.
  const renew = () => {
    const due = Date.now() - reported > REPORT_INTERVAL / 2;
    if (due && inSight() && !model.get("_cell_running")) report();
  };
  const changed = () => {
    report();
    onChange(inSight());
  };
  const observer = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1).isIntersecting;
    changed();
  });
  const timer = setInterval(renew, REPORT_INTERVAL);
  observer.observe(root);
  document.addEventListener("visibilitychange", changed);
  window.addEventListener("pagehide", leave);
  model.on("change:_cell_running", renew);
  return () => {
    observer.disconnect();
    clearInterval(timer);
    document.removeEventListener("visibilitychange", changed);
    window.removeEventListener("pagehide", leave);
    model.off("change:_cell_running", renew);
    leave();
  };
}

function render({ model, el }, samples) {
  const root = element("div", "panel", [], {
    role: "region",
    "aria-label": "GPU status",
    "data-lm-suppress-shortcuts": "true",
  });
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  let [presses, outcome, scheduled, inSight, trackWidth] = [[], null, false, true, 400];

  function draw() {
    scheduled = false;
    const state = Object.fromEntries(TRAITS.map((name) => [name, model.get(`_${name}`)]));
    morphChildren(root, [
      header(state, presses, samples),
      notice(state, presses, outcome),
      ...readingParts(state, samples, trackWidth),
    ]);
    const width = root.querySelector(".gpumagic-axis")?.clientWidth;
    if (width && Math.abs(width - trackWidth) > 20) {
      trackWidth = width;
      schedule();
    }
  }

  function schedule() {
    if (!scheduled) requestAnimationFrame(draw);
    scheduled = true;
  }

  function answered() {
    const answer = model.get("_outcome");
    const position = presses.findIndex(({ press }) => press === answer.press);
    if (position >= 0) [presses, outcome] = [presses.slice(position + 1), answer];
  }

  function forgetOutcome() {
    if (model.get("_cell_running")) outcome = null;
  }

  root.addEventListener("click", ({ target }) => {
    const action = target.closest('button[aria-disabled="false"]')?.dataset.action;
    if (!action) return;
    const request = { action, press: newId() };
    const press = { ...request, slow: false };
    presses.push(press);
    model.send(request);
    setTimeout(() => {
      press.slow = true;
      schedule();
    }, SLOW_ANSWER);
    draw();
  });

  el.classList.add("gpumagic-host");
  el.append(root);
  draw();
  const handlers = [
    ["change:_outcome", answered],
    ["change:_cell_running", forgetOutcome],
    // Out of sight, new samples alone are not worth drawing.
    ["change:_sample", () => inSight && schedule()],
    ...TRAITS.filter((name) => name !== "sample").map((name) => [`change:_${name}`, schedule]),
  ];
  handlers.forEach(([event, handler]) => model.on(event, handler));
  const resized = new ResizeObserver(schedule);
  resized.observe(root);
  const stopReporting = reportSight(model, root, (now) => {
    inSight = now;
    schedule();
  });
  return () => {
    handlers.forEach(([event, handler]) => model.off(event, handler));
    resized.disconnect();
    stopReporting();
  };
}

// The kernel sends each sample once, and all views of a panel draw from this one list.
export default () => {
  const samples = [];
  return {
    initialize({ model }) {
      const add = () => {
        const sample = model.get("_sample");
        if (sample && sample[0] !== samples.at(-1)?.[0]) samples.push(sample);
        samples.splice(0, samples.length - KEPT_SAMPLES);
      };
      samples.push(...model.get("_history"));
      add();
      model.on("change:_sample", add);
    },
    render: (context) => render(context, samples),
  };
};
