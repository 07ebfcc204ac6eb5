// The last error, and those before it.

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

function errorSection({ error, restart, earlier = [] }, cleared = false) {
  const warning = restart && element("div", "error restart", restart);
  if (!error) return warning || emptySection("Last error", cleared ? "cleared" : "none recorded");
  return element("div", "section", [
    element("div", "last", [warning, errorBox(error)]),
    earlier.length > 0 &&
      element("details", "earlier", [
        element("summary", "", `Earlier errors (${earlier.length})`),
        ...earlier.map(errorBox),
      ]),
  ]);
}
