// The format, the command that gives the same result, and the export buttons.

import { call, latest } from "./api.js";
import { maskSettled } from "./brush.js";
import { $, element } from "./dom.js";
import { follow } from "./exports.js";
import { showNote } from "./notices.js";
import { amend, current, state, watch } from "./state.js";

function orderFor({ id, formats }) {
  return { model: state.model, controls: state.controls, format: state.formats[id] ?? formats[0] };
}

async function exportItems(items) {
  const orders = items.map((item) => [item.id, orderFor(item)]);
  await maskSettled();
  for (const [id, order] of orders) follow(await call("POST", `items/${id}/export`, order));
}

const fetchCommand = latest(async ({ id, order }, signal) => {
  const command = id ? await call("POST", `items/${id}/command`, order, signal) : "";
  signal.throwIfAborted();
  // A flag and its value wrap as one.
  $("command").replaceChildren(...command.split(/(?<= )(?=-)/).map((part) => element("span", {}, part)));
});

async function copyCommand() {
  getSelection().selectAllChildren($("command"));
  if (!navigator.clipboard) return showNote("The command is selected. Press Ctrl+C to copy it.");
  await navigator.clipboard.writeText($("command").textContent);
  return showNote("The command is copied. Run it in the folder that holds your file.");
}

function showOutput() {
  const item = current();
  $("format").replaceChildren(...(item?.formats ?? []).map((name) => new Option(name)));
  for (const id of ["format", "export", "copy"]) $(id).disabled = !item;
  $("export-all").hidden = state.items.length < 2;
  $("mask-hint").hidden = !item?.mask.version;
  if (!item) return;
  $("format").value = orderFor(item).format;
  Object.assign($("save-mask"), { href: `api/items/${item.id}/mask`, download: item.maskName });
}

export function startOutput() {
  $("format").onchange = ({ target }) => amend("formats", { [state.selected]: target.value });
  $("export").onclick = () => exportItems([current()]);
  $("export-all").onclick = () => exportItems(state.items);
  $("copy").onclick = copyCommand;
  watch(["selected", "items"], showOutput);
  watch(["selected", "items", "formats", "model", "controls"], () => {
    const item = current();
    fetchCommand({ id: item?.id, order: item && orderFor(item), masked: Boolean(item?.mask.version) });
  });
}
