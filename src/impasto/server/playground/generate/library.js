// A model's jobs, newest first: those that the browser has kept, and the videos that the server has.

import { Store } from "../storage.js";
import { settingsOf } from "./body.js";
import { StreamedJob } from "./jobs.js";
import { badgeOf, methodsOf } from "./methods.js";
import { storedVideos, VideoJob } from "./videos.js";

export class Library {
  jobs = [];
  saved = Promise.resolve(); // settles once the latest change has been stored
  #store;
  #onChange;
  #videoRecords = new Map(); // by id. They hold what the server does not keep, such as the input files

  /** `onChange(job)` hears of each job that is added, changes or goes. */
  constructor(card, tell, onChange) {
    this.card = card;
    this.#store = new Store(card.id, "jobs", tell);
    this.#onChange = onChange;
  }

  async restore() {
    for (const { id, value } of await this.#store.all()) {
      if (value.task === "video") this.#videoRecords.set(id, value);
      else this.#add(StreamedJob.restore(value));
    }
  }

  /** Adds the videos in one page of the server's list. Returns the `after` of the next page, if there is one. */
  async listVideos(after) {
    const { data, has_more, last_id } = await storedVideos(this.card.id, after);
    await Promise.allSettled(this.jobs.map((job) => job.accepted)); // or a video that is just starting would show twice
    for (const video of data) if (!this.#find(video.id)) this.#add(this.#jobOf(video));
    if (!has_more) for (const id of this.#videoRecords.keys()) if (!this.#find(id)) this.#store.remove(id); // expired
    return has_more ? last_id : null;
  }

  /** Adds a job that has yet to run. `links` are its part in a comparison. */
  create(settings, method, links) {
    const created = Math.max(Date.now(), (this.jobs[0]?.record.created ?? 0) + 1); // the server's clock may be ahead
    const record = { task: settings.task, created, settings, label: badgeOf(method, settings), ...links };
    return this.#add(new (settings.task === "video" ? VideoJob : StreamedJob)(record));
  }

  /** Returns the other job of a comparison, if this one is part of one. */
  partnerOf({ record: { id, comparedWith } }) {
    return comparedWith ? this.#find(comparedWith) : id && this.jobs.find(({ record }) => record.comparedWith === id);
  }

  #find(id) {
    return this.jobs.find(({ record }) => record.id === id);
  }

  #jobOf(video) {
    const kept = this.#videoRecords.get(video.id);
    if (kept) return VideoJob.restore(kept, video, true);
    const settings = settingsOf(video, this.card);
    const method = methodsOf(this.card).find(({ id }) => id === settings.method);
    const label = method && badgeOf(method, settings);
    const record = { id: video.id, task: "video", created: 1000 * video.created_at, settings, label };
    return VideoJob.restore(record, video, false);
  }

  #add(job) {
    this.jobs.push(job);
    this.jobs.sort((a, b) => b.record.created - a.record.created);
    job.addEventListener("change", () => this.#changed(job));
    this.#announce(job);
    return job;
  }

  #changed(job) {
    const { record } = job;
    if (job.status === "gone") {
      this.jobs = this.jobs.filter((other) => other !== job);
      if (record.id) this.saved = this.#store.remove(record.id);
    } else if (job.isOwn !== false) {
      this.saved = this.#store.put(record.id, record);
    }
    this.#announce(job);
  }

  #announce(job) {
    for (const each of [job, this.partnerOf(job)]) if (each) this.#onChange(each);
  }
}
