// Keeps conversations in the browser's IndexedDB. The database's version is that of their format.

const VERSION = 1;
const STORE = "conversations";

export const otherTabs = new BroadcastChannel("llamasrv");

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

let database;

async function conversations(mode) {
  if (!database) {
    const opening = indexedDB.open("llamasrv", VERSION);
    // The index lets the list be read without the messages and their images.
    opening.onupgradeneeded = () =>
      opening.result.createObjectStore(STORE, { keyPath: "id" }).createIndex("list", ["updated", "title"]);
    database = done(opening);
  }
  return (await database).transaction(STORE, mode).objectStore(STORE);
}

async function change(id, apply) {
  const store = await conversations("readwrite");
  apply(store);
  await done(store.transaction);
  otherTabs.postMessage(id);
}

export const save = (conversation) => change(conversation.id, (store) => store.put(conversation));
export const remove = (id) => change(id, (store) => store.delete(id));
export const load = async (id) => done((await conversations("readonly")).get(id));

// Returns the id and title of each conversation, the latest first.
export async function list() {
  const request = (await conversations("readonly")).index("list").openKeyCursor(null, "prev");
  const found = [];
  for (let cursor; (cursor = await done(request)); cursor.continue()) {
    found.push({ id: cursor.primaryKey, title: cursor.key[1] });
  }
  return found;
}
