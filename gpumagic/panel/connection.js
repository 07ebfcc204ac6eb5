// What the page and the kernel know of each other.

const REPORT_INTERVAL = 10_000; // milliseconds
const LONGEST_SILENCE = 6000; // The kernel sends a sample every second.
const DISCONNECTED =
  "Disconnected: the kernel has restarted or ended, and these readings are old. " +
  "For a live panel, run %load_ext gpumagic and then %gpu panel.";
const SILENT = "it is disconnected, or inside a long C call. These readings are old.";

const newId = () => Math.random().toString(36).slice(2);

// Tells the kernel whether this view is in sight. Returns what ends that.
function reportSight(model, root, onChange) {
  const view = newId();
  let onScreen = false;
  const inSight = () => onScreen && !document.hidden;
  const send = (state) => model.get("_ended") || isCutOff(model) || model.send({ view, state });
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

// JupyterLab and Notebook drop a kernel's comms when it restarts. Other front ends only fall silent.
function isCutOff(model) {
  const kernel = model.widget_manager?.kernel;
  return kernel === null || kernel?.hasComm?.(model.get("_comm_id")) === false;
}

// Calls back with why the readings are old, or with nothing. Returns what ends that.
function watchForSilence(model, inSight, onChange) {
  let [ticks, said] = [0, ""];
  const look = () => {
    const silent = ticks * 1000 > LONGEST_SILENCE;
    const silence = `No word from the kernel for ${duration(ticks)}: ${SILENT}`;
    const now = isCutOff(model) ? DISCONNECTED : silent ? silence : "";
    if (now !== said) onChange((said = now));
  };
  const heard = () => {
    ticks = 0;
    look();
  };
  // Out of sight, the kernel has no reason to speak.
  const timer = setInterval(() => {
    ticks += inSight() ? 1 : 0;
    look();
  }, 1000);
  model.on("change:_sample", heard);
  return () => {
    clearInterval(timer);
    model.off("change:_sample", heard);
  };
}
