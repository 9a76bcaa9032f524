// The last steps of a render, which need no network: intensity, detail and colour.
//
// `layers` holds the edit and its broad part, three values a pixel, and the intensity that they
// were made with.

const UNITS_A_LEVEL = 128; // as EDIT_UNIT in preview.py
const GREY = 128;
export const EDIT_GAIN = 3; // of the edit when it is shown alone

function gains(layers, { intensity, detail, colour }) {
  const scale = intensity / layers.intensity / UNITS_A_LEVEL;
  return { scale, detail, spread: (colour - detail) * scale };
}

const level = (value) => (value < 0 ? 0 : value > 255 ? 255 : value);

const mixed = (before, edit, broad, { scale, detail, spread }) =>
  level(before + detail * (level(before + scale * edit) - before) + spread * broad);

/** The result's red, green and blue at one pixel. */
export function mixPixel(before, layers, controls, index) {
  const weights = gains(layers, controls);
  return [0, 1, 2].map((channel) => {
    const at = 3 * index + channel;
    return Math.round(mixed(before.data[4 * index + channel], layers.edit[at], layers.broad[at], weights));
  });
}

/** Fills the ImageData `target` from every `step`th pixel of the frame. */
export function mixInto(target, before, layers, controls, { step, editOnly }) {
  const weights = gains(layers, controls);
  const [output, input, { edit, broad }] = [target.data, before.data, layers];
  const { width, height } = before;
  let to = 0;
  for (let y = 0; y < height; y += step) {
    for (let index = y * width, end = index + width; index < end; index += step, to += 4) {
      for (let channel = 0; channel < 3; channel++) {
        const old = input[4 * index + channel];
        const at = 3 * index + channel;
        const value = mixed(old, edit[at], broad[at], weights);
        output[to + channel] = editOnly ? GREY + EDIT_GAIN * (value - old) : value;
      }
      output[to + 3] = input[4 * index + 3];
    }
  }
}
