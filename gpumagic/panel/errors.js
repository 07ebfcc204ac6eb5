// The last error, and those before it.

const MOST_LINES_BESIDE_WORK = 6;

function errorBox(error, folds = false) {
  const [headline = "", ...stack] = error.messages;
  const head = [
    element("div", "error-title", [
      element("span", "heading", error.title),
      element("span", error.fatal ? "verdict fatal" : "verdict", error.verdict),
    ]),
    element("div", "message headline", headline),
  ];
  const rest = [
    ...stack.map((line) => element("div", "message", line)),
    ...error.notes.map((line) => element("div", "note", line)),
  ];
  if (!folds) return element("div", "error", [...head, ...rest]);
  return element("details", "error folding", [element("summary", "", head), ...rest]);
}

// Opens each new error, and folds a long one once, when it would push another cell's work out of
// sight. After that the user decides.
function errorFolder(root) {
  let [shown, hasFolded] = [null, false];
  return ({ error, newest, restart, bars }) => {
    const box = root.querySelector(".gpumagic-folding");
    const key = box && JSON.stringify([newest, restart, error.messages[0]]);
    if (box && key !== shown) [box.open, hasFolded] = [true, false];
    shown = key;
    if (!box || hasFolded || error.fatal) return;
    const isLong = error.messages.length + error.notes.length > MOST_LINES_BESIDE_WORK;
    const hasOtherWork = bars.some(([, cell, , , end]) => end === null && cell !== error.cell);
    if (isLong && hasOtherWork) [box.open, hasFolded] = [false, true];
  };
}

function errorSection({ error, restart, earlier = [] }, { cleared = false, folds = false } = {}) {
  const warning = restart && element("div", "error restart", restart);
  if (!error) return warning || emptySection("Last error", cleared ? "cleared" : "none recorded");
  return element("div", "section", [
    element("div", "last", [warning, errorBox(error, folds)]),
    earlier.length > 0 &&
      element("details", "earlier", [
        element("summary", "", `Earlier errors (${earlier.length})`),
        ...earlier.map((each) => errorBox(each)),
      ]),
  ]);
}
