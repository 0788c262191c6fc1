// A labelled control, with a place for its error. Every field has `get()` and `set(value)`; undefined resets it.

import { fill, h } from "../dom.js";

let count = 0;

/** `content` is what stands under the label, if that is more than the control. */
export function field(label, control, content = control) {
  control.id = `field-${++count}`;
  const error = h("p.error", { id: `${control.id}-error`, role: "alert" });
  control.setAttribute("aria-describedby", error.id);
  const element = h("div.field", {}, h("label", { for: control.id }, label), content, error);
  const setError = (message) => {
    fill(error, message);
    control.setAttribute("aria-invalid", Boolean(message));
  };
  const set = (value) => {
    control.value = value ?? control.defaultValue;
    if (control.selectedIndex === -1) control.selectedIndex = 0;
  };
  control.addEventListener("input", () => setError(null));
  return { element, control, setError, get: () => control.value, set };
}

/** Makes a field as wide as the form. */
export function wide(field) {
  field.element.classList.add("wide");
  return field;
}

/** A text input, since a number input reports a mistyped value as empty, which would run with the default. */
export const numberInput = (attributes) => h("input", { inputmode: "decimal", autocomplete: "off", ...attributes });

export const jsonInput = (placeholder) => h("textarea.code", { rows: 2, spellcheck: "false", placeholder });

/** `entries` are pairs of a value and its label. */
export const select = (entries) => h("select", {}, entries.map(([value, label]) => h("option", { value }, label)));

export function checkField(label, checked) {
  const control = h("input", { type: "checkbox", checked });
  return {
    element: h("label.check.wide", {}, control, label),
    control,
    setError() {},
    get: () => control.checked,
    set: (value) => (control.checked = value ?? checked),
  };
}
