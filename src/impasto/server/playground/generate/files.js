// A field for input files, with a thumbnail or a player for each.

import { button, fill, h } from "../dom.js";
import { field } from "./field.js";
import { isStill, maskView, toMask } from "./mask.js";

const ACCEPTED = {
  image: "image/*,.heic",
  mask: "image/*",
  video: "video/*,image/gif,.mkv",
  audio: "audio/*,video/*",
  tensor: ".safetensors,.npy",
  condition: "image/*,video/*,audio/*",
};

/**
 * `input` has the `kind` and `required` of the model's card, and `several`, `maxBytes` and `ofVideo`.
 * `onChange(files)` hears each change that the user makes. `settled` resolves once the chosen files have been read.
 */
export function filesField(label, input, onChange) {
  const isMask = input.kind.startsWith("mask");
  const accept = isMask && input.ofVideo ? `${ACCEPTED.mask},${ACCEPTED.video}` : ACCEPTED[input.kind];
  const control = h("input", { type: "file", accept, multiple: input.several, "aria-required": `${input.required}` });
  const [invitation, list] = [h("span", { "aria-hidden": "true" }), h("ul.files")];
  const base = field(label, control, [list, h("div.drop", {}, control, invitation)]);
  const self = { ...base, get: () => files, set, setUnderlay, settled: Promise.resolve() };
  let [files, underlay, urls] = [[], undefined, []];

  control.addEventListener("change", () => {
    const chosen = [...control.files];
    control.value = ""; // so that the same file can be chosen again
    if (chosen.length) change(async () => [...(input.several ? files : []), ...(await Promise.all(chosen.map(read)))]);
  });

  /** Copies a file, so that it still works after the original has been edited or moved. */
  async function read(file) {
    if (file.size > input.maxBytes) {
      const limit = `${(input.maxBytes / 1e6).toFixed(1)} MB`;
      throw new Error(`${file.name} is over the ${limit} that this page can send. Choose a smaller file.`);
    }
    if (isMask && (!input.ofVideo || isStill(file))) return toMask(file);
    return new File([await file.arrayBuffer()], file.name, { type: file.type });
  }

  function change(work) {
    self.settled = self.settled.then(work).then(
      (changed) => {
        set(changed);
        self.setError(null);
        onChange(changed);
      },
      (error) => self.setError(error.message),
    );
    return self.settled;
  }

  function set(value = []) {
    files = value;
    for (const url of urls.splice(0)) URL.revokeObjectURL(url);
    fill(list, files.map(itemOf));
    const what = isMask ? "a file: white is repainted" : input.several ? "files" : "a file";
    const first = input.required && !isMask ? "Choose (required)" : `Choose ${what}`;
    fill(invitation, !files.length ? first : input.several ? "Add another" : "Replace");
    self.element.classList.toggle("wide", isMask || files.length > 0);
  }

  /** Gives a mask the image or the video that it is shown over. */
  function setUnderlay(file) {
    if (file === underlay) return;
    underlay = file;
    set(files);
  }

  function itemOf(file) {
    const remove = () => change(() => files.filter((other) => other !== file)).then(() => control.focus());
    const invert = async () => {
      await change(async () => [await toMask(file, true)]);
      list.querySelector("button").focus();
    };
    const isShown = isMask && isStill(file);
    return h(
      "li",
      {},
      isShown ? maskView(file, underlay && previewOf(underlay)) : previewOf(file),
      h("span.name", { title: file.name }, file.name),
      isShown && button("Invert", invert, { "aria-label": `Invert ${label}` }),
      button("Remove", remove, { "aria-label": `Remove ${file.name}` }),
      isMask && !isShown && h("p.hint", {}, "White is repainted. In a video with transparency, the clear area is."),
    );
  }

  function previewOf(file) {
    const tag = { image: "img", video: "video", audio: "audio" }[file.type.split("/")[0]];
    if (!tag) return null;
    urls.push(URL.createObjectURL(file));
    const onerror = ({ target }) => target.remove(); // the server reads more formats than a browser does
    return h(tag, { src: urls.at(-1), alt: tag === "img" && "", controls: tag === "audio", onerror });
  }

  set();
  return self;
}
