// The list of exports: progress, time left, cancelling and downloading.

import { call } from "./api.js";
import { $, download, element, iconButton, showList } from "./dom.js";
import { clock } from "./format.js";
import { state, update, watch } from "./state.js";

const POLL_MILLISECONDS = 300;
const WORDS = { queued: "Waiting", running: "Rendering…", cancelling: "Stopping…", cancelled: "Cancelled", done: "Done" };

const isActive = (job) => ["queued", "running", "cancelling"].includes(job.state);
const save = (job) => download(`api/exports/${job.id}`);

let [timer, polls] = [0, 0];

async function poll() {
  clearTimeout(timer);
  const mine = ++polls;
  const exports = await call("GET", "exports");
  if (mine !== polls) return;
  const due = exports.filter((job) => state.awaited.includes(job.id) && (isActive(job) || job.state === "done"));
  const ready = due.find((job) => job.state === "done"); // one at a time: browsers drop a burst
  update({ exports, awaited: due.filter((job) => job !== ready).map((job) => job.id) });
  if (ready) save(ready);
  if (state.awaited.length || exports.some(isActive)) timer = setTimeout(poll, POLL_MILLISECONDS);
}

/** Shows a new export, and downloads it when it ends. */
export function follow(job) {
  update({ awaited: [...state.awaited, job.id] });
  poll();
}

function progressText({ state: stage, done, total, secondsLeft, error, notes }) {
  if (stage !== "running" || !done) return [error ?? WORDS[stage], ...(stage === "done" ? notes : [])].join("\n");
  const left = secondsLeft === null ? "" : ` · ${clock(secondsLeft)} left`;
  return `Frame ${done}${total ? ` of ${total}` : ""}${left}`;
}

function makeRow(job) {
  const cancel = () => call("POST", `exports/${job.id}/cancel`).then(poll);
  const buttons = [
    element("button", { className: "quiet", onclick: cancel }, "Cancel"),
    iconButton("download", `Download ${job.name}`, () => save(job)),
    iconButton("close", `Remove ${job.name}`, () => call("DELETE", `exports/${job.id}`).then(poll)),
  ];
  return element(
    "li",
    {},
    element("span", { className: "name", title: job.name }, job.name),
    element("span", { className: "cluster" }, ...buttons),
    element("span", { className: "hint" }),
    element("progress", { ariaLabel: job.name }),
  );
}

function refreshRow(row, job) {
  const [, { children: [cancel, again, remove] }, text, bar] = row.children;
  row.dataset.state = job.state;
  text.textContent = progressText(job);
  cancel.hidden = !isActive(job);
  again.hidden = job.state !== "done";
  remove.hidden = isActive(job);
  bar.hidden = job.state !== "running";
  if (job.done && job.total) bar.value = job.done / job.total;
}

function showExports() {
  const ended = state.exports.filter((job) => !isActive(job));
  showList($("exports"), [...state.exports.filter(isActive), ...ended.reverse()], makeRow, refreshRow);
}

export function startExports() {
  watch(["exports"], showExports);
  poll();
}
