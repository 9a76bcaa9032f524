// Fetching the frame and the network's edit, and only the latest of each.

import { latest, send } from "./api.js";
import { showError, showNote } from "./notices.js";
import { current, currentFrame, state, update, watch } from "./state.js";

const PAUSE_MILLISECONDS = 90; // a slider that is still moving asks for nothing

/**
 * The controls to ask the network's edit for. Intensity, detail and colour are left to mix.js.
 * It can only approximate intensity with several passes, or where clipping comes before a blur
 * or a resize, so then the true edit is fetched to replace its guess.
 */
function networkControls(controls, { width = 0, height = 0 } = {}) {
  const { intensity, detail, colour, passes, scale, working_size, wrap } = controls;
  const scaled = scale === "auto" ? Math.min(width, height) > state.studio.mostLines : scale !== 1;
  const filtered = detail !== colour || scaled || working_size !== null || wrap;
  const needsPass = intensity > 0 && (passes > 1 || (intensity > 1 && filtered));
  return { ...controls, intensity: needsPass ? intensity : 1, detail: 1, colour: 1 };
}

async function fetchPixels(path, body, signal) {
  const response = await send("POST", path, body, signal);
  const buffer = await response.arrayBuffer();
  signal.throwIfAborted();
  JSON.parse(response.headers.get("X-Notes")).forEach(showNote);
  return buffer;
}

let shown = null; // the file and frame of `state.before`
let failure = null;

const fetchFrame = latest(async ({ id, frame }, signal) => {
  if (shown?.id !== id) {
    shown = null;
    update({ before: null, layers: null });
  }
  if (!id) return;
  const { width, height } = current();
  const pixels = new Uint8ClampedArray(await fetchPixels(`items/${id}/frame`, { frame }, signal));
  shown = { id, frame };
  update({ before: new ImageData(pixels, width, height), layers: null });
});

let frameArrives = null;

const fetchEdit = latest(async ({ id, frame, model, controls }, signal) => {
  failure?.remove();
  update({ preview: id ? "working" : "idle" });
  if (!id) return;
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));
  const values = new Int16Array(await fetchPixels(`items/${id}/edit`, { frame, model, controls }, signal));
  await frameArrives;
  signal.throwIfAborted();
  const [edit, broad] = [values.subarray(0, values.length / 2), values.subarray(values.length / 2)];
  update({ layers: { edit, broad, intensity: controls.intensity }, preview: "ready" });
});

function fail(error) {
  failure = showError(error);
  update({ layers: null, preview: "failed" });
}

const place = () => ({ id: state.selected, frame: currentFrame() });

function refresh() {
  const controls = networkControls(state.controls, current());
  const next = () => fetchFrame(place());
  // Within one video, the frame on its way is awaited, so that scrubbing shows pictures as it goes.
  frameArrives = shown?.id === state.selected ? frameArrives.then(next, next) : next();
  const editArrives = fetchEdit({ ...place(), model: state.model, controls, mask: current()?.mask.version });
  Promise.all([frameArrives, editArrives]).catch(fail);
}

export function startPreview() {
  watch(["selected", "frames", "model", "controls", "items"], refresh);
}
