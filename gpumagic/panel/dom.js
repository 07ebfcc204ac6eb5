// Builds and updates the page's nodes. Words reach the page as text, never as markup.

function filled(node, classes, content, attributes) {
  const names = classes.split(" ").filter(Boolean);
  node.setAttribute("class", names.map((name) => `gpumagic-${name}`).join(" "));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...[content].flat().filter(Boolean));
  return node;
}

function element(tag, classes, content = [], attributes = {}) {
  return filled(document.createElement(tag), classes, content, attributes);
}

function shape(tag, classes, content = [], attributes = {}) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return filled(node, classes, content, attributes);
}

// Changes only what differs, so focus, scrolling, open folds and selected text all survive.
function morph(node, wanted) {
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morphChildren(node, [...wanted.childNodes]);
}

function morphChildren(node, children) {
  children.forEach((child, position) => {
    const old = node.childNodes[position];
    if (old) morph(old, child);
    else node.append(child);
  });
  while (node.childNodes.length > children.length) node.lastChild.remove();
}

function duration(seconds) {
  if (seconds < 0.0005) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function emptySection(title, text) {
  return element("div", "row", [element("span", "heading", title), element("span", "muted", text)]);
}
