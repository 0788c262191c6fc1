// The server's LoRAs, each with a switch and a scale.

import { fill, h } from "../dom.js";
import { numberInput } from "./field.js";

const choiceIn = ({ name, scale, target }) => ({ name, scale: scale.value, target });

export function loraField(loras) {
  const rows = loras.map(({ name }) => ({
    name,
    on: h("input", { type: "checkbox" }),
    scale: numberInput({ "aria-label": `Scale of ${name}`, placeholder: 1 }),
  }));
  const error = h("p.error", { role: "alert" });
  const setError = (message) => fill(error, message);
  const lines = rows.map(({ name, on, scale }) => h("div.lora", {}, h("label.check", {}, on, name), scale));
  const set = (chosen = loras.filter((lora) => lora.scale)) => {
    for (const row of rows) {
      const lora = chosen.find(({ name }) => name === row.name);
      row.on.checked = Boolean(lora);
      row.scale.value = lora?.scale ?? "";
      row.target = lora?.target;
    }
  };
  set();
  return {
    element: h("fieldset.field.wide", { oninput: () => setError(null) }, h("legend", {}, "LoRAs"), lines, error),
    control: rows[0]?.on,
    setError,
    get: () => rows.filter(({ on }) => on.checked).map(choiceIn),
    set,
  };
}
