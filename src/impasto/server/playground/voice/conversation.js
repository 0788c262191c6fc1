// The list of turns, which the browser keeps over a reload. It follows a growing reply until the user scrolls up.

import { button, h } from "../dom.js";
import { Store } from "../storage.js";
import { releaseAudio } from "./player.js";
import { Turn } from "./turns.js";

export class Conversation {
  #turns = [];
  #store;
  #list = h("ol.turns", { "aria-label": "Conversation" });
  #scroller;
  #latest = button("Jump to the latest", () => this.#showEnd(), { class: "latest", hidden: true });
  #isFollowing = true;
  #top = 0; // where the scroll was last seen

  constructor(model, greeting, tell) {
    this.#store = new Store(model, "turns", tell);
    this.#scroller = h("div.scroller", { onscroll: () => this.#track() }, this.#list, greeting);
    this.element = h("div.conversation", {}, this.#scroller, this.#latest);
    const observer = new ResizeObserver(() => this.#keepPlace());
    for (const element of [this.#list, this.#scroller]) observer.observe(element);
    // Only the draft can be written while the page is closing, so it holds the words of a reply that is under way.
    addEventListener("pagehide", () => {
      const last = this.#turns.at(-1);
      if (last?.data.cutBy) this.#store.draft = { id: last.id, said: last.data.said };
    });
  }

  /** Shows the stored turns. An unfinished one offers `askAgain(turn)`. */
  async load(askAgain) {
    const { draft } = this.#store;
    for (const { id, value } of await this.#store.all()) {
      const isCut = id === draft?.id && !value.said;
      const turn = new Turn(isCut ? { ...value, said: draft.said } : value, id);
      turn.end(() => askAgain(turn));
      this.#append(turn);
      if (isCut) this.save(turn);
    }
    this.#store.draft = null;
  }

  async history() {
    return (await Promise.all(this.#turns.map((turn) => turn.messages()))).flat();
  }

  add(turn) {
    this.#append(turn);
    this.#showEnd();
    return this.save(turn);
  }

  has(turn) {
    return this.#turns.includes(turn);
  }

  save(turn) {
    return this.#store.put(turn.id, turn.data);
  }

  async remove(turn) {
    this.#turns = this.#turns.filter((each) => each !== turn);
    await this.#store.remove(turn.id);
    this.#detach(turn);
  }

  async clear() {
    const turns = this.#turns.splice(0);
    this.#store.draft = null;
    await this.#store.clear();
    for (const turn of turns) this.#detach(turn);
  }

  #detach({ element }) {
    releaseAudio(element);
    element.remove();
  }

  #append(turn) {
    this.#turns.push(turn);
    this.#list.append(turn.element);
  }

  #showEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#track();
  }

  /** Notes a scroll. Only one upwards stops the following, since new text also leaves the view short of the end. */
  #track() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    if (!clientHeight) return;
    if (scrollHeight - clientHeight - scrollTop < 2) this.#isFollowing = true;
    else if (scrollTop < this.#top) this.#isFollowing = false;
    this.#top = scrollTop;
    this.#latest.hidden = this.#isFollowing;
  }

  #keepPlace() {
    this.#track();
    if (this.#isFollowing) this.#showEnd();
  }

  /** Scrolls back to the user's place, which a browser forgets while an element is detached. */
  restorePlace() {
    this.#scroller.scrollTop = this.#isFollowing ? this.#scroller.scrollHeight : this.#top;
  }
}
