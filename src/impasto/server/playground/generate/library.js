// A model's jobs, newest first: those that the browser has kept, and the videos that the server has.

import { Store } from "../storage.js";
import { settingsOf } from "./body.js";
import { AudioJob } from "./jobs.js";
import { badgeOf, methodsOf } from "./methods.js";
import { ImageJob, storedVideos, VideoJob } from "./stored.js";

const JOBS = { image: ImageJob, video: VideoJob, audio: AudioJob };

export class Library {
  jobs = [];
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
    const restoring = [];
    for (const { id, value } of await this.#store.all()) {
      if (value.task === "video") this.#videoRecords.set(id, value);
      else restoring.push(this.#restoreKept(value));
    }
    await Promise.all(restoring);
  }

  /** The job that this tab is running. After a reload, it is the one that the tab was running. */
  get current() {
    return this.#store.note && this.#find(this.#store.note);
  }

  set current(job) {
    this.#store.note = job?.record.id ?? null;
  }

  /** Adds the videos in one page of the server's list. Returns the `after` of the next page, if there is one. */
  async listVideos(after) {
    const { data, has_more, last_id } = await storedVideos(this.card.id, after);
    await Promise.allSettled(this.jobs.map((job) => job.accepted)); // or a video that is just starting would show twice
    const added = data.filter(({ id }) => !this.#find(id)).map((video) => this.#add(this.#jobOf(video)).resume(video));
    await Promise.all(added);
    if (!has_more) for (const id of this.#videoRecords.keys()) if (!this.#find(id)) this.#store.remove(id); // expired
    return has_more ? last_id : null;
  }

  /** Adds a job that has yet to run. `links` are its part in a comparison. */
  create(settings, method, links) {
    const created = Math.max(Date.now(), (this.jobs[0]?.record.created ?? 0) + 1); // the server's clock may be ahead
    const record = { task: settings.task, created, settings, label: badgeOf(method, settings), ...links };
    return this.#add(new JOBS[settings.task](record));
  }

  /** Returns the other job of a comparison, if this one is part of one. */
  partnerOf({ record: { id, comparedWith } }) {
    return comparedWith ? this.#find(comparedWith) : id && this.jobs.find(({ record }) => record.comparedWith === id);
  }

  #find(id) {
    return this.jobs.find(({ record }) => record.id === id);
  }

  /** A record with no outputs is of an image job that was still running, or had failed, when it was last seen. */
  async #restoreKept(record) {
    const job = new JOBS[record.task](record);
    if (record.outputs) return this.#add(Object.assign(job, job.keep(record.outputs)));
    await this.#add(job).resume();
    if (job.status === "gone") this.#store.remove(record.id);
  }

  #jobOf(video) {
    const kept = this.#videoRecords.get(video.id);
    if (kept) return new VideoJob(kept);
    const settings = settingsOf(video, this.card);
    const method = methodsOf(this.card).find(({ id }) => id === settings.method);
    const label = method && badgeOf(method, settings);
    const record = { id: video.id, task: "video", created: 1000 * video.created_at, settings, label };
    return Object.assign(new VideoJob(record), { isOwn: false });
  }

  #add(job) {
    this.jobs.push(job);
    this.jobs.sort((a, b) => b.record.created - a.record.created);
    job.save = () => this.#save(job);
    job.addEventListener("change", () => this.#changed(job));
    this.#announce(job);
    return job;
  }

  /**
   * A record is written when its job starts, and when it gets outputs. Another tab may change it too, by adding the
   * outputs or deleting some, so a deletion starts from what is stored, and a job that the server has lost is left there.
   */
  async #save({ record, status, isDiscarded, deletedSeeds }) {
    if (isDiscarded) await this.#store.remove(record.id);
    else if (deletedSeeds.length) await this.#store.removePart(record.id, (kept) => without(kept, deletedSeeds));
    else if (status === "running" || record.outputs) await this.#store.put(record.id, record);
  }

  #changed(job) {
    if (job.status === "gone") this.jobs = this.jobs.filter((other) => other !== job);
    this.#announce(job);
  }

  #announce(job) {
    for (const each of [job, this.partnerOf(job)]) if (each) this.#onChange(each);
  }
}

/** Returns a record without the outputs of these seeds, or null if it has no others. */
function without(record, seeds) {
  const outputs = (record.outputs ?? []).filter(({ seed }) => !seeds.includes(seed));
  return outputs.length ? { ...record, outputs } : null;
}
