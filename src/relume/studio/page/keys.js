// Keyboard shortcuts. The dialog in index.html lists them.

import { beginStroke, changeMask, resizeBrush, toggleBrush } from "./brush.js";
import { $ } from "./dom.js";
import { stepFile } from "./files.js";
import { dismissNotices } from "./notices.js";
import { compare } from "./overlays.js";
import { holdToPan } from "./pointer.js";
import { state, update } from "./state.js";
import { stepFrame } from "./timeline.js";
import { fit, pan, view, zoomActual, zoomIn, zoomOut } from "./view.js";

const STEP = 40;

const ANYWHERE = {
  1: () => update({ mode: "wipe" }),
  2: () => update({ mode: "after" }),
  3: () => update({ mode: "edit" }),
  c: () => compare(true),
  "+": zoomIn,
  "=": zoomIn,
  "-": zoomOut,
  f: fit,
  z: () => zoomActual(),
  b: () => toggleBrush("on"),
  x: () => toggleBrush("protects"),
  m: () => toggleBrush("tint"),
  "[": () => resizeBrush(1 / 1.25),
  "]": () => resizeBrush(1.25),
  ",": () => stepFrame(-1),
  ".": () => stepFrame(1),
  j: () => stepFile(1),
  k: () => stepFile(-1),
  "?": () => $("keys").showModal(),
  escape: dismissNotices,
};

// Buttons and sliders have their own use for these.
const ON_THE_PICTURE = {
  arrowleft: () => pan(STEP, 0),
  arrowright: () => pan(-STEP, 0),
  arrowup: () => pan(0, STEP),
  arrowdown: () => pan(0, -STEP),
  enter: () => state.brush.on && state.before && beginStroke([view().x, view().y]).end(),
};

const WITH_CONTROL = {
  z: (event) => changeMask(event.shiftKey ? "redo" : "undo"),
  y: () => changeMask("redo"),
  o: () => $("open").click(),
  e: () => $("export").click(),
};

function actionFor(event) {
  const { target, ctrlKey, metaKey, altKey } = event;
  const key = event.key.toLowerCase();
  if (event.defaultPrevented || $("keys").open || target.matches('[type="number"]')) return null;
  if ((ctrlKey || metaKey) && !altKey) return WITH_CONTROL[key];
  if (altKey && /^(\w|arrow.*)$/.test(key)) return null; // some layouts need Alt for a bracket
  const onPicture = target === document.body || $("stage").contains(target);
  if (key === " ") return onPicture || (state.brush.on && $("stage").matches(":hover")) ? () => holdToPan(true) : null;
  return ANYWHERE[key] ?? (onPicture ? ON_THE_PICTURE[key] : null);
}

export function startKeys() {
  $("show-keys").onclick = ANYWHERE["?"];
  addEventListener("keydown", (event) => {
    const action = actionFor(event);
    if (!action) return;
    event.preventDefault();
    if (event.key === " ") $("stage").focus({ focusVisible: false }); // or its release would press a button
    action(event);
  });
  addEventListener("keyup", ({ key }) => {
    if (key.toLowerCase() === "c") compare(false);
    if (key === " ") holdToPan(false);
  });
  addEventListener("blur", () => {
    compare(false);
    holdToPan(false);
  });
}
