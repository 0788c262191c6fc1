// The server's LoRAs, each with a switch and a scale.

import { fill, h } from "../dom.js";
import { numberIn, numberInput } from "./field.js";

export function loraField(loras) {
  const rows = loras.map(({ name }) => ({
    name,
    on: h("input", { type: "checkbox" }),
    scale: numberInput({ "aria-label": `Scale of ${name}`, placeholder: 1 }),
  }));
  const error = h("p.error", { role: "alert" });
  const lines = rows.map(({ name, on, scale }) => h("div.lora", {}, h("label.check", {}, on, name), scale));
  const set = (chosen) => {
    for (const { name, on, scale } of rows) {
      const lora = chosen.find((lora) => lora.name === name);
      on.checked = Boolean(lora);
      scale.value = lora?.scale ?? "";
    }
  };
  set(loras.filter((lora) => lora.scale));
  return {
    element: h("fieldset.field.wide", { hidden: !rows.length }, h("legend", {}, "LoRAs"), lines, error),
    control: rows[0]?.on,
    setError: (message) => fill(error, message),
    get: () => rows.filter(({ on }) => on.checked).map(({ name, scale }) => ({ name, scale: numberIn(scale) })),
    set,
  };
}
