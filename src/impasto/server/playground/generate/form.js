// The settings, built from the model's card. A blank field is not sent, and shows the default that then applies.

import { fill, h } from "../dom.js";
import { allDefaultsOf, defaultsOf, takesSeveral, taskOf, typeOf } from "./card.js";
import { checkField, field, jsonInput, numberInput, select, wide } from "./field.js";
import { filesField } from "./files.js";
import { loraField } from "./loras.js";
import { ACCELERATION_FIELDS, isExact, methodsOf } from "./methods.js";
import { textOf } from "./values.js";
import { argumentOf, attributed, inPlainWords, JSON_FIELDS, labelOf } from "./words.js";

// These are always in view, in this order. The card's other settings go under "More settings".
const MAIN = [
  ...["strength", "controlnet_conditioning_scale", "ip_adapter_scale", "width", "height", "num_frames", "fps"],
  ...["audio_length", "num_inference_steps", "guidance_scale", "true_cfg_scale", "seed", "n", "lora"],
];
const ACCELERATION = ["method", "speedup", "threshold", "custom"];
// The fields that may show an error, where the server has another name for them.
const SHOWN_AT = {
  input: ["prompt"],
  size: ["width"],
  input_reference: ["image"],
  cache_dit_params: ["threshold"],
};
const NOT_FOR = { image: /^(video|audio)$/, audio: /^(?!audio$|diffusers_kwargs)/ }; // inputs that a task's route lacks

export class Form {
  /** `onChange(name, files)` hears each edit by the user. It gets arguments only if the edit was of input files. */
  constructor(card, onChange) {
    this.card = card;
    this.methods = methodsOf(card);
    this.hint = h("p.hint");
    const changed = (...what) => {
      this.#refresh();
      onChange(...what);
    };
    this.inputs = this.#inputs(changed);
    this.fields = { ...this.inputs, ...this.#modelFields(), ...this.#ownFields() };

    const unplaced = new Set(Object.keys(this.fields));
    const place = (names) => names.filter((name) => unplaced.delete(name)).map((name) => this.fields[name].element);
    const isRare = (name) => card.media[name].kind === "tensor" && !card.media[name].required;
    const tensors = place(Object.keys(this.inputs).filter(isRare));
    const [inputs, start] = [place(Object.keys(this.inputs)), place(["task", "prompt"])];
    const [main, acceleration] = [place(MAIN), place(ACCELERATION)];
    const fold = (title, fields) => h("details", {}, h("summary", {}, title), h("div.fields", {}, fields));
    this.element = h(
      "div.settings",
      { oninput: () => changed() },
      h("div.fields", {}, start),
      h("div.fields.inputs", {}, inputs),
      h("div.fields", {}, main),
      h("div.fields.method", {}, acceleration, this.hint),
      fold("More settings", place([...unplaced])),
      tensors.length > 0 && fold("Tensor inputs", tensors),
    );
    this.#refresh();
  }

  #inputs(onChange) {
    const { card } = this;
    const maxBytes = 0.75 * card.limits.max_body_mb * 2 ** 20; // files travel as base64
    const inputs = Object.entries(card.media).map(([name, entry]) => {
      const input = { ...entry, several: takesSeveral(card, name), maxBytes, ofVideo: taskOf(card) === "video" };
      return [name, filesField(labelOf(name), input, (files) => onChange(name, files))];
    });
    return Object.fromEntries(inputs);
  }

  #modelFields() {
    const controlOf = (name, usual) => {
      if (name === "prompt") return h("textarea.prompt", { rows: 3 }, this.card.example_prompt ?? "");
      if (name === "scheduler") return select([["", "Default"], ...this.card.schedulers.map((name) => [name, name])]);
      return {
        text: () => h("textarea", { rows: 2 }),
        boolean: () => select([["", `Default (${usual ? "on" : "off"})`], ["true", "On"], ["false", "Off"]]),
        scales: () => numberInput({ inputmode: "text", title: "One for all, or one for each with spaces between" }),
        number: numberInput,
      }[typeOf(name, usual)]();
    };
    const fields = Object.entries(allDefaultsOf(this.card)).map(([name, usual]) => {
      const made = field(labelOf(name), controlOf(name, usual));
      return [name, made.control.type === "textarea" ? wide(made) : made];
    });
    return Object.fromEntries(fields);
  }

  #ownFields() {
    return {
      task: wide(field("The model makes", select([["image", "Images"], ["video", "Video"], ["audio", "Audio"]]))),
      seed: field("Seed", numberInput({ placeholder: "random", inputmode: "numeric" })),
      n: field("Outputs", numberInput({ placeholder: 1 })),
      lora: loraField(this.card.loras),
      method: field("Acceleration", select(this.methods.map(({ id, label }) => [id, label]))),
      speedup: field("N", numberInput({ value: 3 })),
      threshold: field("Threshold", numberInput({ placeholder: "auto" })),
      custom: wide(field("Acceleration fields (JSON)", jsonInput('{"accelerators": {...}}'))),
      diffusers_kwargs: wide(field("Other pipeline arguments (JSON)", jsonInput('{"name": value}'))),
      other: wide(field("Other request fields (JSON)", jsonInput('{"scheduler_config": {...}}'))),
      previews: checkField("Live preview, which takes some time", true),
    };
  }

  get task() {
    return taskOf(this.card) ?? this.fields.task.get();
  }

  get method() {
    return this.methods.find(({ id }) => id === this.fields.method.get());
  }

  /** Resolves once every file that has been chosen is ready to send. */
  get settled() {
    return Promise.all(Object.values(this.inputs).map((input) => input.settled));
  }

  /** Shows the fields that apply: an input file selects another pipeline, and a plan has its own step count. */
  #refresh() {
    const { card, fields, inputs, method, task } = this;
    const [underlay] = ["video", "image", "input_reference"].flatMap((name) => inputs[name]?.get() ?? []);
    for (const [name, input] of Object.entries(inputs)) {
      const isIdleMask = name === "mask" && !underlay && !card.media.mask.required;
      input.element.hidden = isIdleMask || Boolean(NOT_FOR[task]?.test(name));
      if (card.media[name].kind.startsWith("mask")) input.setUnderlay(underlay);
    }
    const given = Object.keys(inputs).filter((name) => !inputs[name].element.hidden && inputs[name].get().length);
    const defaults = defaultsOf(card, given);
    if (method.steps) defaults.num_inference_steps = method.steps;
    for (const [name, usual] of Object.entries(allDefaultsOf(card))) {
      const blank = name === "prompt" ? "Describe what to make" : typeOf(name, usual) === "text" ? "" : "auto";
      fields[name].element.hidden = !(name in defaults);
      fields[name].control.placeholder = textOf(defaults[name]) || blank;
    }
    const shown = {
      task: !taskOf(card),
      n: task !== "audio",
      lora: card.loras.length > 0,
      previews: task !== "audio" && !card.stages, // a model that is split into stages has no previews
      ...Object.fromEntries(ACCELERATION.slice(1).map((name) => [name, method.setting === name])),
    };
    for (const [name, visible] of Object.entries(shown)) fields[name].element.hidden = !visible;
    fill(this.hint, method.hint);
  }

  /** Returns the settings that apply, which `write` accepts. They are text as typed, and lists of files. */
  read() {
    return { ...this.#values(({ element }) => !element.hidden), task: this.task };
  }

  /** Returns all that is in the form, including fields that are hidden for now. */
  readAll() {
    return this.#values(() => true);
  }

  #values(isWanted) {
    const wanted = Object.entries(this.fields).filter(([, field]) => isWanted(field));
    return Object.fromEntries(wanted.map(([name, field]) => [name, field.get()]));
  }

  /** Fills in the form, and returns the names of the choices that the server no longer offers. */
  write(settings) {
    for (const [name, field] of Object.entries(this.fields)) field.set(settings[name]);
    this.clearErrors();
    this.#refresh();
    const isLost = (name) => settings[name] && settings[name] !== this.fields[name]?.get();
    const loras = (settings.lora ?? []).filter(({ name }) => !this.card.loras.some((lora) => lora.name === name));
    return [
      isLost("method") && `the ${settings.method.replace(":", " ")}`,
      isLost("scheduler") && `the scheduler ${settings.scheduler}`,
      ...loras.map(({ name }) => `the LoRA ${name}`),
    ].filter(Boolean);
  }

  /** Puts files in one input, and leaves the other fields as they are. */
  writeFiles(name, files) {
    this.inputs[name].set(files);
    this.#refresh();
  }

  /** Says beside these inputs that their files must be chosen again. */
  showMissing(names) {
    for (const name of names) this.#showAt(this.inputs[name], "The file is no longer at hand. Choose it again.");
  }

  /** Selects an accelerated method if Exact is chosen, since a comparison needs one. */
  accelerate() {
    if (isExact(this.method)) this.fields.method.set(this.methods.find((method) => !isExact(method)).id);
    this.#refresh();
  }

  clearErrors() {
    for (const { setError } of Object.values(this.fields)) setError(null);
  }

  /** Returns a message of the server's in the form's words. */
  explain(message) {
    return inPlainWords(message, Object.keys(this.fields));
  }

  /** Shows an error beside the field that it is about. Returns false if no such field is on the page. */
  showError(given) {
    const error = attributed(given, this.read());
    const place = this.#placesOf(error).find((name) => this.fields[name]?.element.hidden === false);
    if (!place) return false;
    this.#showAt(this.fields[place], inPlainWords(error.message, Object.keys(this.fields), place));
    this.fields[place].control.focus();
    return true;
  }

  /** Returns the fields that an error may be about, the likeliest first. */
  #placesOf({ param, message, code }) {
    // A pipeline's own refusal has no param, but may quote its arguments.
    if (!param) return code === "invalid_value" ? [...message.matchAll(/`(\w+)`/g)].map((match) => match[1]) : [];
    const isNamed = (argument) => argument && (param === argument || new RegExp(`\\b${argument}\\b`).test(message));
    const isTyped = (name) => this.fields[name].get().includes(`"${param}"`);
    return [
      ...JSON_FIELDS.filter(isTyped),
      ...Object.keys(this.inputs).filter((name) => isNamed(argumentOf(name))),
      param,
      ...(SHOWN_AT[param] ?? []),
      ...(ACCELERATION_FIELDS.includes(param) ? ["method"] : []),
    ];
  }

  #showAt(field, message) {
    field?.setError(message);
    field?.element.closest("details")?.setAttribute("open", "");
  }
}
