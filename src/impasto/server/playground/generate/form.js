// The settings, built from the model's card. A blank field is not sent, and shows the default that then applies.

import { fill, h } from "../dom.js";
import { field, numberIn, numberInput, imageField } from "./field.js";
import { loraField } from "./loras.js";
import { isExact, methodsOf } from "./methods.js";

const MAIN = {
  width: "Width",
  height: "Height",
  num_frames: "Frames",
  fps: "Frames a second",
  audio_length: "Seconds",
  num_inference_steps: "Steps",
  guidance_scale: "Guidance",
  true_cfg_scale: "True CFG scale",
  strength: "Strength",
};
const MORE = {
  guidance_scale_2: "Second guidance",
  guidance_rescale: "Guidance rescale",
  max_sequence_length: "Prompt tokens",
};
export const MODEL_FIELDS = ["prompt", "negative_prompt", ...Object.keys({ ...MAIN, ...MORE })];

const TASKS = { picture: "image", video: "video", "video with sound": "video", sound: "audio" };
// The field that shows an error, where the server has another name for it.
const SHOWN_AT = {
  input: "prompt",
  size: "width",
  input_reference: "image",
  quality: "method",
  cache_dit_params: "method",
};

/** Says whether the model needs a control image, and takes the input image as that. */
function takesImageAsControl({ media = {}, needs_image }) {
  return Boolean(needs_image && media.control_image?.required && !(media.image ?? media.input_reference)?.required);
}

/** Says which inputs the model needs that this form has no field for, if any. */
function lacking(card) {
  const { media = {}, output } = card;
  const offered = { image: ["image", "mask"], video: ["input_reference"], audio: [] }[TASKS[output] ?? "image"];
  if (takesImageAsControl(card)) offered.push("control_image");
  const names = Object.keys(media).filter((name) => media[name].required && !offered.includes(name));
  return names.length ? `This model needs ${names.join(" and ")}, which this page cannot upload. Use the API instead.` : "";
}

export class Form {
  constructor(card) {
    this.card = card;
    this.methods = methodsOf(card);
    this.hint = h("p.hint");
    this.previews = h("input", { type: "checkbox", checked: !card.stages }); // a model that is split into stages has no previews
    this.fields = this.#fields();
    const place = (...names) => names.map((name) => this.fields[name].element);
    for (const element of place("prompt", "negative_prompt", "image", "mask", "diffusers_kwargs", "task")) {
      element.classList.add("wide");
    }
    const main = place("task", "prompt", "image", "mask", ...Object.keys(MAIN), "seed", "n", "lora");
    const more = place("negative_prompt", ...Object.keys(MORE), "diffusers_kwargs");
    const live = h("label.check.wide", { hidden: Boolean(card.stages) }, this.previews, "Live preview, which takes some time");
    this.element = h(
      "div.settings",
      { onchange: () => this.#refresh() },
      h("p.hint.needs", { hidden: !lacking(card) }, lacking(card)),
      h("div.fields", {}, main),
      h("div.fields.method", {}, place("method", "speedup", "threshold"), this.hint),
      h("details", {}, h("summary", {}, "More settings"), h("div.fields", {}, more, live)),
    );
    this.#refresh();
  }

  #fields() {
    const select = (entries) => h("select", {}, entries.map(([value, label]) => h("option", { value }, label)));
    const numbers = Object.entries({ ...MAIN, ...MORE }).map(([name, label]) => [name, field(label, numberInput())]);
    const extras = h("textarea.code", { rows: 2, spellcheck: "false", placeholder: '{"name": value}' });
    const refresh = () => this.#refresh();
    const imageLabel = takesImageAsControl(this.card) ? "Control image" : "Input image";
    const example = this.card.example_prompt ?? "";
    return {
      ...Object.fromEntries(numbers),
      task: field("The model makes", select([["image", "Images"], ["video", "Video"], ["audio", "Audio"]])),
      prompt: field("Prompt", h("textarea.prompt", { rows: 3, placeholder: "Describe what to make" }, example)),
      negative_prompt: field("Negative prompt", h("textarea", { rows: 2 })),
      image: imageField(imageLabel, TASKS[this.card.output] !== "video", refresh),
      mask: imageField("Mask (white is repainted)", false, refresh),
      seed: field("Seed", numberInput({ placeholder: "random", inputmode: "numeric" })),
      n: field("Outputs", numberInput({ placeholder: 1 })),
      lora: loraField(this.card.loras),
      method: field("Acceleration", select(this.methods.map(({ id, label }) => [id, label]))),
      speedup: field("N", numberInput({ value: 3 })),
      threshold: field("Threshold", numberInput({ placeholder: "auto" })),
      diffusers_kwargs: field("Other pipeline arguments (JSON)", extras),
    };
  }

  get task() {
    return TASKS[this.card.output] ?? this.fields.task.control.value; // not every pipeline says what it makes
  }

  get method() {
    return this.methods.find(({ id }) => id === this.fields.method.control.value);
  }

  /** Shows the fields that apply: an input image selects another pipeline, and a plan has its own step count. */
  #refresh() {
    const { card, fields, method, task } = this;
    const editing = fields.image.files.length > 0;
    const defaults = { ...(editing ? card.edit_fields : card.fields) };
    if (method.steps) defaults.num_inference_steps = method.steps;
    const shown = {
      ...Object.fromEntries(MODEL_FIELDS.map((name) => [name, name in defaults])),
      task: !TASKS[card.output],
      image: card.takes_image && task !== "audio",
      mask: card.takes_mask && editing && task === "image",
      n: task !== "audio",
      speedup: method.setting === "speedup",
      threshold: method.setting === "threshold",
    };
    for (const [name, visible] of Object.entries(shown)) fields[name].element.hidden = !visible;
    for (const name of Object.keys({ ...MAIN, ...MORE })) fields[name].control.placeholder = defaults[name] ?? "auto";
    fields.negative_prompt.control.placeholder = defaults.negative_prompt ?? "";
    fill(this.hint, method.hint);
  }

  /** Returns the settings as plain data, which `write` accepts. */
  read() {
    const settings = { task: this.task, method: this.method.id, previews: this.previews.checked };
    for (const [name, { element, control, files, get }] of Object.entries(this.fields)) {
      if (element.hidden || name in settings) continue;
      const isText = control.type === "textarea" || name === "seed";
      settings[name] = files ?? get?.() ?? (isText ? control.value || undefined : numberIn(control));
    }
    return settings;
  }

  write(settings) {
    for (const [name, { control, set }] of Object.entries(this.fields)) {
      if (set) set(settings[name] ?? []);
      else control.value = settings[name] ?? control.defaultValue;
      if (control?.selectedIndex === -1) control.selectedIndex = 0; // a stored video's plan may be gone
    }
    this.clearErrors();
    this.#refresh();
  }

  /** Selects an accelerated method if Exact is chosen, since a comparison needs one. */
  accelerate() {
    if (isExact(this.method)) this.fields.method.control.value = this.methods.find((method) => !isExact(method)).id;
    this.#refresh();
  }

  clearErrors() {
    for (const { setError } of Object.values(this.fields)) setError(null);
  }

  /** Shows an error beside the field that it names. Returns false if no such field is on the page. */
  showError({ param, message }) {
    const isImage = param === "control_image" && takesImageAsControl(this.card);
    const named = this.fields[isImage ? "image" : (SHOWN_AT[param] ?? param)];
    if (!named || named.element.hidden) return false;
    named.setError(message.startsWith(`${param}: `) ? message.slice(param.length + 2) : message);
    named.element.closest("details")?.setAttribute("open", "");
    named.control.focus();
    return true;
  }
}
