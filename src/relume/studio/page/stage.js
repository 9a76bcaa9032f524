// Drawing the picture: before, after, the mask's tint and the pixel grid.

import { PROTECTED } from "./brush.js";
import { $, element } from "./dom.js";
import { clamp } from "./format.js";
import { mixInto } from "./mix.js";
import { current, state, update, watch } from "./state.js";
import { placement, view, visible } from "./view.js";

const DRAFT_MILLISECONDS = 35;
const SETTLE_MILLISECONDS = 160;
const SHARP_ZOOM = 3;
const GRID_ZOOM = 24;

const [before, after] = [element("canvas"), element("canvas")];
let mixture = null; // the ImageData behind `after`
let mixedPart = null; // where that lies in the picture
let pixelsAMillisecond = 30_000;
let [partDue, frameDue, settling] = [null, 0, 0];

function put(canvas, pixels) {
  const { width, height } = pixels;
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
}

const whole = () => ({ left: 0, top: 0, width: state.before.width, height: state.before.height, step: 1 });

/** While a slider moves: only what is in view, and as coarsely as it takes to keep up. */
function draft() {
  const [place, seen, frame] = [placement(), visible(), state.before];
  const span = (from, to, origin, most) => {
    const first = Math.min(Math.floor((from - origin) / place.scale), most - 1);
    return [first, clamp(Math.ceil((to - origin) / place.scale) - first, 1, most - first)];
  };
  const [left, width] = span(seen.left, seen.right, place.left, frame.width);
  const [top, height] = span(seen.top, seen.bottom, place.top, frame.height);
  const step = Math.ceil(Math.sqrt((width * height) / (pixelsAMillisecond * DRAFT_MILLISECONDS)));
  return { left, top, width, height, step };
}

function mix(part) {
  const [width, height] = [part.width, part.height].map((side) => Math.ceil(side / part.step));
  if (mixture?.width !== width || mixture.height !== height) mixture = new ImageData(width, height);
  const started = performance.now();
  put(after, mixInto(mixture, state, { ...part, editOnly: state.mode === "edit" }));
  const taken = performance.now() - started;
  if (taken > 5) pixelsAMillisecond = (width * height) / taken; // the clock is coarse
  mixedPart = part;
}

function remix(part) {
  clearTimeout(settling);
  if (part === draft) settling = setTimeout(remix, SETTLE_MILLISECONDS, whole);
  partDue = part;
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

/** Draws `source` over `part` of the picture, between two positions across the stage. */
function drawPart(pen, source, from, to, { part = whole(), backdrop = true } = {}) {
  const [place, { top, bottom }] = [placement(), visible()];
  pen.save();
  pen.beginPath();
  pen.rect(from, top, to - from, bottom - top);
  pen.clip();
  pen.fillStyle = pen.createPattern(checks, "repeat");
  if (backdrop) pen.fill();
  pen.transform(place.scale, 0, 0, place.scale, place.left, place.top);
  pen.drawImage(source, part.left, part.top, part.width, part.height);
  pen.restore();
}

function drawMask(pen) {
  const [{ left, top, scale }, seen] = [placement(), visible()];
  if (state.tint && state.brush.tint) drawPart(pen, state.tint, seen.left, seen.right, { backdrop: false });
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
  if (partDue && state.layers) mix(partDue());
  [frameDue, partDue] = [0, null];
  canvas.width = Math.round(box.width * devicePixelRatio); // this also clears it
  canvas.height = Math.round(box.height * devicePixelRatio);
  if (!state.before || !current()) return;
  const [pen, { zoom }, { left, right, wipe }] = [canvas.getContext("2d"), view(), visible()];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.imageSmoothingEnabled = zoom < SHARP_ZOOM && !Number.isInteger(zoom);
  pen.imageSmoothingQuality = "high";
  const split = state.comparing || !state.layers ? right : state.mode === "wipe" ? wipe : left;
  if (split > left) drawPart(pen, before, left, split);
  if (split < right) drawPart(pen, after, split, right, { part: mixedPart });
  if (state.brush.on && !state.comparing) drawMask(pen);
  if (zoom >= GRID_ZOOM) drawGrid(pen);
}

export function startStage() {
  paintChecks();
  watch(["before"], () => state.before && put(before, state.before));
  watch(["layers", "mode"], () => remix(whole));
  watch(["controls"], () => remix(draft));
  watch(["before", "views", "wipe", "comparing", "brush", "tint", "strokes"], redraw);
  new ResizeObserver(() => update({ views: state.views })).observe($("stage"));
}
