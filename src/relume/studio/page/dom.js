// Small helpers for elements. Text only ever enters the page as text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function iconButton(icon, label, onclick) {
  const svg = $("open").querySelector("svg").cloneNode(true);
  svg.firstChild.setAttribute("href", `icons.svg#${icon}`);
  return element("button", { className: "quiet", title: label, ariaLabel: label, onclick }, svg);
}

export function setRange(input, value) {
  input.value = value;
  input.style.setProperty("--share", (input.value - input.min) / (input.max - input.min) || 0);
}

export function onSegment(group, choose) {
  for (const button of group.children) button.onclick = () => choose(button.value);
}

export function showSegment(group, value) {
  for (const button of group.children) button.ariaPressed = button.value === String(value);
}

/** Gives `parent` one child for each record. Children that stay are kept, and so is the focus. */
export function showList(parent, records, make, refresh) {
  const old = new Map([...parent.children].map((child) => [child.dataset.id, child]));
  for (const [id, child] of old) if (!records.some((record) => record.id === id)) child.remove();
  records.forEach((record, index) => {
    const child = old.get(record.id) ?? make(record);
    child.dataset.id = record.id;
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index]);
    refresh(child, record);
  });
}

export function download(href, name = "") {
  element("a", { href, download: name }).click();
}
