// Choosing, loading and saving presets.

import { call } from "./api.js";
import { CONTROLS } from "./controls.js";
import { $, download, element } from "./dom.js";
import { capital } from "./format.js";
import { state, update, watch } from "./state.js";

const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export async function loadPreset(file) {
  const query = new URLSearchParams({ name: file.name });
  update({ controls: await call("POST", `presets/read?${query}`, file) });
}

async function savePreset() {
  const text = await call("POST", "presets/write", { controls: state.controls });
  download(URL.createObjectURL(new Blob([text], { type: "application/toml" })), "look.toml");
}

function showPreset() {
  const { controls, studio: { presets } } = state;
  $("preset").value = Object.keys(presets).find((name) => same(presets[name], controls)) ?? "";
  const unshown = Object.keys(controls).filter(
    (name) => !(name in CONTROLS || same(controls[name], presets.default[name])),
  );
  $("unshown").hidden = !unshown.length;
  $("unshown").textContent = `The preset also sets ${unshown.join(", ")}.`;
}

export function startPresets() {
  const { presets } = state.studio;
  const custom = element("option", { value: "", hidden: true, disabled: true }, "Custom");
  $("preset").append(custom, ...Object.keys(presets).map((name) => new Option(capital(name), name)));
  $("preset").onchange = () => update({ controls: presets[$("preset").value] });
  $("save-preset").onclick = savePreset;
  $("load-preset").onclick = () => $("preset-picker").click();
  $("preset-picker").onchange = ({ target }) => {
    [...target.files].forEach(loadPreset);
    target.value = "";
  };
  watch(["controls"], showPreset);
}
