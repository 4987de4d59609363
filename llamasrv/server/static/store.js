// Keeps chats and unsent messages in the browser's IndexedDB. The database's version is that of their format.

const VERSION = 2;
const [CHATS, DRAFTS] = ["conversations", "drafts"];

export const otherTabs = new BroadcastChannel("llamasrv");

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

// In version 1 a chat's messages are a list. In version 2 each names the one that it follows, so that a chat can branch.
function upgrade({ oldVersion, target: { result, transaction } }) {
  // The index lets the list be read without the messages and their images.
  if (!oldVersion) result.createObjectStore(CHATS, { keyPath: "id" }).createIndex("list", ["updated", "title"]);
  result.createObjectStore(DRAFTS, { keyPath: "id" });
  transaction.objectStore(CHATS).openCursor().onsuccess = ({ target: { result: cursor } }) => {
    if (!cursor) return;
    const { messages, forgotten, ...chat } = cursor.value;
    const linked = messages.map((message, at) => ({ ...message, id: `${at}`, parent: at ? `${at - 1}` : "", forgotten }));
    cursor.update({ ...chat, model: messages.at(-1)?.model, messages: linked, chosen: {} });
    cursor.continue();
  };
}

let database;

async function table(name, mode) {
  if (!database) {
    const opening = indexedDB.open("llamasrv", VERSION);
    Object.assign(opening, { onupgradeneeded: upgrade, onblocked: () => otherTabs.dispatchEvent(new Event("blocked")) });
    database = done(opening).then((opened) => Object.assign(opened, { onversionchange: () => opened.close() }));
  }
  return (await database).transaction(name, mode).objectStore(name);
}

// Replaces a chat with what `change` returns for it, which is nothing to delete it. No other tab can write in between.
export async function update(id, change) {
  const store = await table(CHATS, "readwrite");
  store.get(id).onsuccess = ({ target }) => {
    const changed = change(target.result);
    if (changed) store.put(changed);
    else store.delete(id);
  };
  await done(store.transaction);
  otherTabs.postMessage(id);
}

export async function saveDraft(id, draft) {
  const store = await table(DRAFTS, "readwrite");
  if (draft) store.put({ id, ...draft });
  else store.delete(id);
  await done(store.transaction);
}

export const load = async (id) => done((await table(CHATS, "readonly")).get(id));
export const loadDraft = async (id) => done((await table(DRAFTS, "readonly")).get(id));

// Returns the id and title of each conversation, the latest first.
export async function list() {
  const request = (await table(CHATS, "readonly")).index("list").openKeyCursor(null, "prev");
  const found = [];
  for (let cursor; (cursor = await done(request)); cursor.continue()) {
    found.push({ id: cursor.primaryKey, title: cursor.key[1] });
  }
  return found;
}
