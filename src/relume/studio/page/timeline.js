// Scrubbing through a video.

import { $, setRange } from "./dom.js";
import { clamp } from "./format.js";
import { amend, current, currentFrame, watch } from "./state.js";

function goTo(frame) {
  const item = current();
  if (item) amend("frames", { [item.id]: clamp(frame, 0, item.frames - 1) });
}

export const stepFrame = (by) => goTo(currentFrame() + by);

function showTimeline() {
  const frames = current()?.frames ?? 1;
  $("timeline").hidden = frames === 1;
  $("scrubber").max = frames - 1;
  setRange($("scrubber"), currentFrame());
  // Padded with spaces as wide as a digit, so that the scrubber keeps its length.
  const number = String(currentFrame() + 1).padStart(String(frames).length, "\u2007");
  $("frame-number").textContent = $("scrubber").ariaValueText = `Frame ${number} of ${frames}`;
}

export function startTimeline() {
  $("scrubber").oninput = ({ target }) => goTo(target.valueAsNumber);
  $("frame-back").onclick = () => stepFrame(-1);
  $("frame-forward").onclick = () => stepFrame(1);
  watch(["selected", "frames"], showTimeline);
}
