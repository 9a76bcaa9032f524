// Opening files by picking, dropping and pasting, and the strip of those that are open.

import { call, upload } from "./api.js";
import { $, element, iconButton, showList } from "./dom.js";
import { clock } from "./format.js";
import { showError, showNote } from "./notices.js";
import { loadPreset } from "./presets.js";
import { current, state, update, watch } from "./state.js";

let uploadsBegun = 0;

async function openFile(file, entry) {
  const limit = state.studio.uploadMegabytes;
  try {
    if (file.size > limit * 1e6) {
      throw new Error(`${file.name} is larger than the limit of ${limit} MB. Raise it with --upload-limit, or use relume render.`);
    }
    const item = await upload(file, (share) => {
      entry.share = share;
      update({ uploads: state.uploads });
    });
    update({ items: [...state.items, item] });
    for (const note of item.notes) showNote(note.includes(item.name) ? note : `${item.name}: ${note}`);
    return item;
  } catch (error) {
    showError(error);
    return null;
  } finally {
    update({ uploads: state.uploads.filter((other) => other !== entry) });
  }
}

async function openFiles(given) {
  const isPreset = (file) => /\.toml$/i.test(file.name);
  given.filter(isPreset).forEach(loadPreset);
  const files = given.filter((file) => !isPreset(file));
  const entries = files.map(({ name }) => ({ id: `upload-${uploadsBegun++}`, name, share: 0 }));
  update({ uploads: [...state.uploads, ...entries] });
  let first = null;
  for (const [index, file] of files.entries()) {
    const item = await openFile(file, entries[index]);
    if (item && !first) update({ selected: (first = item).id });
  }
}

async function close(id) {
  const index = state.items.findIndex((item) => item.id === id);
  const { name, mask } = state.items[index];
  if (mask.version && !confirm(`Close ${name}, and lose its mask?`)) return;
  await call("DELETE", `items/${id}`);
  const items = state.items.filter((item) => item.id !== id);
  const next = items[index] ?? items.at(-1);
  update({ items, selected: state.selected === id ? (next?.id ?? null) : state.selected });
}

export function stepFile(by) {
  const item = state.items[state.items.indexOf(current()) + by];
  if (item) update({ selected: item.id });
}

function makeTile({ id, name, share, seconds }) {
  if (share !== undefined) {
    return element("li", { className: "uploading", title: name }, element("progress", { ariaLabel: `Opening ${name}` }));
  }
  const picture = element("img", { src: `api/items/${id}/thumbnail`, alt: name, draggable: false });
  const onclick = () => update({ selected: id });
  const choose = element("button", { className: "thumbnail", title: name, onclick }, picture);
  if (seconds !== null) choose.append(element("span", { className: "length" }, clock(seconds)));
  const remove = iconButton("close", `Close ${name}`, () => close(id));
  remove.className = "remove";
  return element("li", {}, choose, remove);
}

function refreshTile({ firstChild }, { id, share }) {
  if (share === undefined) firstChild.ariaCurrent = id === state.selected;
  else if (share < 1) firstChild.value = share;
  else firstChild.removeAttribute("value"); // the server is reading it
}

function showTitle() {
  const item = current();
  $("name").textContent = $("name").title = item?.name ?? "";
  $("facts").textContent = item ? `${item.width} × ${item.height}` : "";
  $("empty").hidden = Boolean(item);
  document.title = item ? `${item.name} · Relume studio` : "Relume studio";
  $("items").querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
}

function takeDrops() {
  const showTarget = (shown) => document.body.classList.toggle("dropping", shown);
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    showTarget(true);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || showTarget(false));
  addEventListener("drop", (event) => {
    event.preventDefault();
    showTarget(false);
    openFiles([...event.dataTransfer.files]);
  });
}

export function startFiles() {
  $("open").onclick = () => $("picker").click();
  $("open").title += ` Each may have up to ${state.studio.uploadMegabytes} MB.`;
  $("picker").onchange = ({ target }) => {
    openFiles([...target.files]);
    target.value = "";
  };
  takeDrops();
  addEventListener("paste", (event) => openFiles([...event.clipboardData.files]));
  addEventListener("beforeunload", (event) => state.uploads.length && event.preventDefault());
  watch(["items", "uploads", "selected"], () => {
    showList($("items"), [...state.items, ...state.uploads], makeTile, refreshTile);
  });
  watch(["selected"], showTitle);
}
