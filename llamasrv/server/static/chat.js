// A chat: a tree of messages, in which an edit or a retry starts a branch. Several tabs may add to one at once.

import * as store from "./store.js";

const TITLE_LENGTH = 80;
// A tab saves the reply that it is writing every second, so one that is older than this has lost its tab.
export const ABANDONED_MS = 4000;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
export const titleOf = (message) => message?.content.trim().slice(0, TITLE_LENGTH) || (message?.images.length ? "Image" : "New chat");

export class Chat {
  // Each message has an `id`, and in `parent` that of the one before it. `chosen` has the shown child of each parent.
  messages = [];
  chosen = {};
  // The reply that this tab is writing, and the controller that stops it.
  running = null;

  constructor(id, settings, model) {
    Object.assign(this, { id, settings: { ...settings }, model });
  }

  // Returns the messages that are shown, in order.
  get path() {
    const children = Map.groupBy(this.messages, (message) => message.parent);
    const path = [];
    for (let parent = ""; children.has(parent); parent = path.at(-1).id) {
      path.push(children.get(parent).find(({ id }) => id === this.chosen[parent]) ?? children.get(parent).at(-1));
    }
    return path;
  }

  versions(message) {
    return this.messages.filter((other) => other.parent === message.parent);
  }

  // Adds messages to the chat and shows them. Only this, and `create`, store a chat that is not stored.
  add(messages) {
    this.messages.push(...messages);
    const chosen = Object.fromEntries(messages.map(({ id, parent }) => [parent, id]));
    Object.assign(this.chosen, chosen);
    const fields = { title: titleOf(this.path[0]), updated: Date.now(), model: this.model };
    return this.#write((stored = this.#record()) => ({
      ...stored,
      ...fields,
      messages: [...stored.messages, ...messages],
      chosen: { ...stored.chosen, ...chosen },
    }));
  }

  // Stores a chat that has no message yet, so that its settings and what has been typed survive a reload.
  create(title) {
    return this.#write((stored) => (stored?.messages.length ? stored : { ...this.#record(), title }));
  }

  saveFields() {
    return this.#write((stored) => stored && { ...stored, settings: this.settings, model: this.model });
  }

  saveReply(reply) {
    reply.saved = Date.now();
    const replaced = (messages) => messages.map((message) => (message.id === reply.id ? reply : message));
    return this.#write((stored) => stored && { ...stored, messages: replaced(stored.messages) });
  }

  choose({ id, parent }) {
    this.chosen[parent] = id;
    return this.#write((stored) => stored && { ...stored, chosen: { ...stored.chosen, [parent]: id } });
  }

  // Takes back messages that the server refused, and shows the branches of `chosen` again.
  withdraw(messages, chosen) {
    const ids = messages.map(({ id }) => id);
    const without = (all) => {
      const isContinued = all.some(({ id, parent }) => ids.includes(parent) && !ids.includes(id));
      return isContinued ? all : all.filter(({ id }) => !ids.includes(id));
    };
    Object.assign(this, { messages: without(this.messages), chosen });
    return this.#write((stored) => stored && { ...stored, messages: without(stored.messages), chosen });
  }

  discardIfEmpty() {
    return this.#write((stored) => (stored?.messages.length ? stored : null));
  }

  async remove() {
    this.running?.controller.abort();
    await Promise.all([this.#write(() => null), store.saveDraft(this.id, null)]);
  }

  // Takes in what is stored, and returns whether anything is. A message stays the same object, as its view belongs to that.
  async load() {
    const writes = this.#writes;
    const stored = await store.load(this.id);
    if (writes !== this.#writes) return this.load();
    if (!stored) return false;
    const known = new Map(this.messages.map((message) => [message.id, message]));
    this.messages = stored.messages.map((message) => {
      if (message.id === this.running?.reply.id) return this.running.reply;
      const isAbandoned = message.isPending && !(Date.now() - message.saved < ABANDONED_MS);
      const ending = isAbandoned ? { isPending: false, ending: "Interrupted" } : { ending: message.ending };
      return Object.assign(known.get(message.id) ?? {}, message, ending);
    });
    Object.assign(this, { settings: stored.settings, model: stored.model, chosen: stored.chosen });
    return true;
  }

  #writes = 0;

  #write(change) {
    this.#writes++;
    return store.update(this.id, change);
  }

  #record() {
    return { id: this.id, updated: Date.now(), settings: this.settings, model: this.model, messages: [], chosen: {} };
  }
}
