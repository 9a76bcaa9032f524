// What the page knows. Files, masks and exports live on the server, and the rest in the browser's
// storage, which is written at every change so that a reload loses nothing.

const STORAGE = "relume-studio";
const stored = {
  session: null,
  model: null,
  controls: null,
  selected: null,
  frames: {}, // these three by the file's id
  views: {},
  formats: {},
  mode: "wipe",
  wipe: 0.5,
  more: false,
  brush: { on: false, protects: true, channels: "all", radius: 32, softness: 0.5, opacity: 1, tint: true },
  awaited: [], // the exports to download when they end
};

export const state = {
  ...stored,
  studio: null, // the server's models, presets and limits
  items: [],
  uploads: [],
  exports: [],
  before: null, // ImageData of the frame
  layers: null, // the edit: see mix.js
  preview: "idle", // or working, ready or failed
  comparing: false,
  tint: null, // a picture of the mask
  strokes: [], // those that it does not show yet
};

const watchers = [];

/** Calls `react` now, and after each change of one of `keys`. */
export function watch(keys, react) {
  watchers.push({ keys, react });
  react();
}

export function update(changes) {
  Object.assign(state, changes);
  if (Object.keys(changes).some((key) => key in stored)) save();
  for (const { keys, react } of watchers) if (keys.some((key) => key in changes)) react();
}

/** Changes some entries of one of the state's objects. */
export const amend = (key, entries) => update({ [key]: { ...state[key], ...entries } });

export const current = () => state.items.find((item) => item.id === state.selected);

export const currentFrame = () => state.frames[state.selected] ?? 0;

function save() {
  try {
    const values = Object.keys(stored).map((key) => [key, state[key]]);
    localStorage.setItem(STORAGE, JSON.stringify(Object.fromEntries(values)));
  } catch {
    // The browser forbids storage. The page works without it.
  }
}

function saved() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE));
  } catch {
    return null;
  }
}

export function restore({ session, items, ...studio }) {
  const fresh = { session, model: studio.models[0][0], controls: studio.presets.default };
  const old = saved();
  Object.assign(state, old?.session === session ? old : fresh, { studio, items });
  update({ selected: (current() ?? items[0])?.id ?? null });
}
