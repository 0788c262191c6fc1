// A labelled control, with a place for its error.

import { button, fill, h } from "../dom.js";

let count = 0;

export function field(label, control, ...extras) {
  control.id = `field-${++count}`;
  const error = h("p.error", { id: `${control.id}-error`, role: "alert" });
  control.setAttribute("aria-describedby", error.id);
  const element = h("div.field", {}, h("label", { for: control.id }, label), control, ...extras, error);
  const setError = (message) => {
    fill(error, message);
    control.setAttribute("aria-invalid", Boolean(message));
  };
  control.addEventListener("input", () => setError(null));
  return { element, control, setError };
}

/** A text input, since a number input reports a mistyped value as empty, which would run with the default. */
export const numberInput = (attributes) => h("input", { inputmode: "decimal", autocomplete: "off", ...attributes });

/** Returns undefined when blank. Text that is not a number is sent as typed, so that the server names the error. */
export function numberIn(control) {
  const text = control.value.trim();
  if (text) return Number.isFinite(Number(text)) ? Number(text) : text;
}

/** A field for image files. */
export function imageField(label, multiple, onChange) {
  const control = h("input", { type: "file", accept: "image/*", multiple, onchange: () => set([...control.files]) });
  const thumbnails = h("div.thumbnails");
  const self = { ...field(label, control, thumbnails), files: [], set };

  function set(files) {
    const transfer = new DataTransfer();
    for (const file of files) transfer.items.add(file);
    control.files = transfer.files;
    self.files = files;
    for (const image of thumbnails.querySelectorAll("img")) URL.revokeObjectURL(image.src);
    const images = files.map((file) => h("img", { src: URL.createObjectURL(file), alt: file.name }));
    fill(thumbnails, images, files.length > 0 && button("Remove", remove, { "aria-label": `Remove ${label}` }));
    onChange();
  }

  function remove() {
    set([]);
    self.setError(null);
    control.focus();
  }

  return self;
}
