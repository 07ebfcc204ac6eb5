// The whole panel, and its buttons.

const KEPT_SAMPLES = 180;
const SLOW_ANSWER = 600; // milliseconds
const TIME_TO_READ = 8000;
const BUTTONS = {
  sync: ["Sync", "Wait for all queued work, as %gpu sync does"],
  free: ["Free memory", "Release the memory that no variable holds, as %gpu free does"],
  clear: ["Clear error", "Forget the recorded errors"],
  freeze: ["Freeze", "Replace the panel with static HTML"],
};
const SWITCHES = {
  check: "Turn bad indices and overruns into exceptions that CUDA survives",
  races: "As --check, and also find data races and missing barriers",
  nan: "Name the PyTorch operation where a NaN began",
};
const TRAITS = (
  "device gpus gpu_note sample processes streams work bars now error earlier newest restart " +
  "switches engines cell_running acting outcomes paused ended"
).split(" ");

function currentDevice(device) {
  return element("span", "row", [
    element("span", "muted", "Current device"),
    element("span", "device", device),
  ]);
}

// A switch is "held" while a header or another switch needs it, and then cannot be turned off here.
function switches(state, presses) {
  const control = ([name, now]) => {
    const queued = presses.some(({ action }) => action.startsWith(`${name} `));
    const held = now === "held" || (name === "check" && state.switches.races !== "off");
    return element("button", queued ? "button switch queued" : "button switch", `--${name}`, {
      type: "button",
      role: "switch",
      title: held ? "On, since a header or another switch needs it" : SWITCHES[name],
      "data-action": `${name} ${now === "off" ? "on" : "off"}`,
      "aria-checked": now !== "off",
      "aria-disabled": queued || held,
    });
  };
  const controls = state.ended ? [] : Object.entries(state.switches).map(control);
  return element("div", "switches", controls, { role: "group", "aria-label": "Checks" });
}

function header(state, presses, samples) {
  const button = ([action, [label, title]]) => {
    const queued = presses.some((press) => press.action === action);
    const useless = (action === "clear" && !state.error) || presses.at(-1)?.action === "freeze";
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
    // Only the cell's own thread could ask.
    element("span", "label as-of", state.cell_running && "as of the last guard or watched call"),
    element("span", "label span", state.gpus.length > 0 && `plots: last ${duration(plotSpan(samples))}`),
    switches(state, presses),
    !state.ended && element("div", "buttons", Object.entries(BUTTONS).map(button)),
    element("div", "paused", state.paused, { role: "status" }),
  ]);
}

// A press waits in the kernel's queue, behind every cell that was started before it.
function notices(state, presses, outcomes) {
  const hasWork = Object.keys(state.work).length > 0;
  const isStillTrue = ({ action, failed }) => !state.ended && (failed || action !== "sync" || !hasWork);
  const lines = outcomes
    .filter((outcome) => outcome.text && isStillTrue(outcome))
    .map(({ text, failed }) => element("div", failed ? "notice bad" : "notice", text));
  if (presses.length && !state.ended) {
    const names = presses.map(({ action }) => BUTTONS[action]?.[0] ?? `--${action}`).join(" and ");
    const when = "once the running cell, and any queued behind it, have ended.";
    // A cell that holds the GIL can keep the kernel from saying that it is running.
    const slow = presses[0].slow ? ` If a cell is running, it will act ${when}` : "";
    let text = `${names}…${slow}`;
    if (state.cell_running) text = `${names} will act ${when}`;
    else if (["sync", "free"].includes(state.acting)) text = `${BUTTONS[state.acting][0]} is waiting for the GPU…`;
    lines.push(element("div", "notice", text));
  }
  return element("div", "notices", lines, { role: "status" });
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
    status && errorSection(status),
  ]);
}

function phaseOf(start, end, stream, bound) {
  if (end !== null) return "done";
  if (start === null) return "waiting";
  if (bound && stream?.state === "idle") return "quiet";
  return stream?.state === "stalled" ? "stalled" : "running";
}

function readingParts(state, { samples, processes }, trackWidth) {
  const streams = state.streams.map(([name, device, priority], row) => {
    const [doing, work] = state.work[row] ?? ["idle", ""];
    return { name, device, priority, state: doing, work };
  });
  const bars = state.bars.map(([row, cell, queued, start, end, outcome, bound]) => {
    const phase = phaseOf(start, end, streams[row], bound);
    const isBound = Boolean(bound) || phase === "stalled";
    return { row, cell, queued, start: start ?? state.now, end: end ?? state.now, phase, outcome, isBound };
  });
  const gpus = state.gpus.map((gpu) => ({ ...gpu, processes: processes[gpu.key] }));
  const cluster = state.engines;
  return [
    // These come first, so that no number of GPUs pushes them out of sight.
    errorSection(state, { cleared: bars.some((bar) => bar.outcome === "failed"), folds: true }),
    streamSection(streams, bars, trackWidth),
    gpuSection(gpus, state.gpu_note, samples, streams),
    ...(cluster ? [emptySection("Engines", cluster.summary), ...cluster.engines.map(engineBox)] : []),
  ];
}

function render({ model, el }, kept) {
  const root = element("div", "panel", [], {
    role: "region",
    "aria-label": "GPU status",
    "data-lm-suppress-shortcuts": "true",
  });
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  let [presses, outcomes, scheduled, inSight, trackWidth, stale] = [[], [], false, true, 400, ""];
  const updateFold = errorFolder(root);

  function draw() {
    scheduled = false;
    const state = Object.fromEntries(TRAITS.map((name) => [name, model.get(`_${name}`)]));
    if (stale && !state.ended) Object.assign(state, { paused: stale, ended: stale === DISCONNECTED });
    root.classList.toggle("gpumagic-old", Boolean(state.paused));
    morphChildren(root, [
      header(state, presses, kept.samples),
      notices(state, presses, outcomes),
      ...readingParts(state, kept, trackWidth),
    ]);
    updateFold(state);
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
    for (const answer of model.get("_outcomes")) {
      const position = presses.findIndex(({ press }) => press === answer.press);
      if (position < 0) continue;
      const outcome = { ...answer, action: presses[position].action, time: Date.now() };
      presses = presses.slice(position + 1);
      outcomes.push(outcome);
      // A failure stays until the next cell or click, since no cell shows it.
      if (!outcome.failed) setTimeout(() => forget(outcome), TIME_TO_READ);
    }
  }

  function forget(outcome) {
    outcomes = outcomes.filter((each) => each !== outcome);
    schedule();
  }

  function forgetOutcomes() {
    outcomes = outcomes.filter(({ time }) => Date.now() - time < TIME_TO_READ);
  }

  root.addEventListener("click", ({ target }) => {
    const action = target.closest('button[aria-disabled="false"]')?.dataset.action;
    if (!action) return;
    forgetOutcomes();
    const after = [...outcomes, ...presses].map(({ press }) => press);
    const request = { action, press: newId(), newest: model.get("_newest"), after };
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
    ["change:_outcomes", answered],
    ["change:_cell_running", () => model.get("_cell_running") && forgetOutcomes()],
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
  const stopWatching = watchForSilence(model, () => inSight, (why) => {
    stale = why;
    schedule();
  });
  return () => {
    stopWatching();
    handlers.forEach(([event, handler]) => model.off(event, handler));
    resized.disconnect();
    stopReporting();
  };
}

// The kernel sends each sample and each GPU's processes once, and a panel's views share them.
export default () => {
  const [samples, processes] = [[], {}];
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
      Object.assign(processes, model.get("_all_processes"), model.get("_processes"));
      model.on("change:_processes", () => Object.assign(processes, model.get("_processes")));
    },
    render: (context) => render(context, { samples, processes }),
  };
};
