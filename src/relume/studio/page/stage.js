// Drawing the picture: before, after, the mask's tint and the pixel grid.

import { PROTECTED } from "./brush.js";
import { $, element } from "./dom.js";
import { mixInto } from "./mix.js";
import { current, state, update, watch } from "./state.js";
import { placement, view, visible } from "./view.js";

const DRAFT_PIXELS = 2.2e6; // a larger picture is mixed coarsely while a slider moves
const SETTLE_MILLISECONDS = 160;
const SHARP_ZOOM = 3;
const GRID_ZOOM = 24;

const [before, after] = [element("canvas"), element("canvas")];
let mixture = null; // the ImageData behind `after`
let [stepDue, frameDue, settling] = [0, 0, 0];

function put(canvas, pixels) {
  const { width, height } = pixels;
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
}

function mix(step) {
  const [width, height] = [state.before.width, state.before.height].map((side) => Math.ceil(side / step));
  if (mixture?.width !== width || mixture.height !== height) mixture = new ImageData(width, height);
  mixInto(mixture, state.before, state.layers, state.controls, { step, editOnly: state.mode === "edit" });
  put(after, mixture);
}

function remix(step) {
  clearTimeout(settling);
  if (step > 1) settling = setTimeout(remix, SETTLE_MILLISECONDS, 1);
  stepDue = step;
  redraw();
}

function redraw() {
  frameDue ||= requestAnimationFrame(draw);
}

const checks = element("canvas", { width: 24, height: 24 });

function paintChecks() {
  const pen = checks.getContext("2d");
  pen.fillStyle = "#262626";
  pen.fillRect(0, 0, 24, 24);
  pen.fillStyle = "#333333";
  for (const corner of [0, 12]) pen.fillRect(corner, corner, 12, 12);
}

/** Draws `source` over the picture's place, between two positions across the stage. */
function drawPart(pen, source, from, to, backdrop = true) {
  const [place, { top, bottom }] = [placement(), visible()];
  pen.save();
  pen.beginPath();
  pen.rect(from, top, to - from, bottom - top);
  pen.clip();
  pen.fillStyle = pen.createPattern(checks, "repeat");
  if (backdrop) pen.fill();
  pen.drawImage(source, place.left, place.top, place.right - place.left, place.bottom - place.top);
  pen.restore();
}

function drawMask(pen) {
  const [{ left, top, scale }, seen] = [placement(), visible()];
  if (state.tint && state.brush.tint) drawPart(pen, state.tint, seen.left, seen.right, false);
  for (const { points, radius, softness, protects } of state.strokes) {
    pen.beginPath();
    for (const [x, y] of [points[0], ...points]) pen.lineTo(left + x * scale, top + y * scale);
    pen.lineTo(left + points.at(-1)[0] * scale + 0.01, top + points.at(-1)[1] * scale); // a dab has a length too
    pen.lineCap = pen.lineJoin = "round";
    pen.lineWidth = radius * scale * (2 - softness);
    pen.strokeStyle = protects ? `rgb(${PROTECTED.colour} / ${PROTECTED.opacity})` : "#ffffff40";
    pen.stroke();
  }
}

function drawGrid(pen) {
  const [{ left, top, scale }, seen, hair] = [placement(), visible(), 1 / devicePixelRatio];
  pen.fillStyle = "#00000026";
  for (let x = seen.left + ((left - seen.left) % scale); x < seen.right; x += scale) {
    pen.fillRect(x, seen.top, hair, seen.bottom - seen.top);
  }
  for (let y = seen.top + ((top - seen.top) % scale); y < seen.bottom; y += scale) {
    pen.fillRect(seen.left, y, seen.right - seen.left, hair);
  }
}

function draw() {
  const [canvas, box] = [$("canvas"), $("stage").getBoundingClientRect()];
  if (stepDue && state.layers) mix(stepDue);
  frameDue = stepDue = 0;
  canvas.width = Math.round(box.width * devicePixelRatio); // this also clears it
  canvas.height = Math.round(box.height * devicePixelRatio);
  if (!state.before || !current()) return;
  const [pen, { zoom }, { left, right, wipe }] = [canvas.getContext("2d"), view(), visible()];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.imageSmoothingEnabled = zoom < SHARP_ZOOM && !Number.isInteger(zoom);
  pen.imageSmoothingQuality = "high";
  const split = state.comparing || !state.layers ? right : state.mode === "wipe" ? wipe : left;
  if (split > left) drawPart(pen, before, left, split);
  if (split < right) drawPart(pen, after, split, right);
  if (state.brush.on && !state.comparing) drawMask(pen);
  if (zoom >= GRID_ZOOM) drawGrid(pen);
}

export function startStage() {
  paintChecks();
  watch(["before"], () => state.before && put(before, state.before));
  watch(["layers", "mode"], () => remix(1));
  watch(["controls"], () => {
    if (state.layers) remix(Math.ceil(Math.sqrt(state.layers.edit.length / 3 / DRAFT_PIXELS)));
  });
  watch(["before", "views", "wipe", "comparing", "brush", "tint", "strokes"], redraw);
  new ResizeObserver(() => update({ views: state.views })).observe($("stage"));
}
