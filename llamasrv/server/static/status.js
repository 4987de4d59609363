// Follows the server: its models, its metrics, and whether it is there at all.

import { $, copyButton } from "./dom.js";
import { readMetrics, serverStats, snippet } from "./panels.js";
import { access, call, useKey } from "./server.js";
import { notify } from "./transcript.js";

const POLL_MS = 1000;

let cards = [];
let metrics;
let wanted;
let wasUnreachable = false;
export let model = "";

export const contextLength = (id) => cards.find((card) => card.id === id)?.max_model_len ?? Infinity;

// Chooses a chat's model, now or as soon as the server lists it. Without an `id`, the present one stays.
export function wantModel(id) {
  wanted = id;
  const ids = cards.map((card) => card.id);
  const chosen = [wanted, model, localStorage.getItem("llamasrv-model"), ids[0]].find((one) => ids.includes(one));
  if (chosen) chooseModel(chosen);
}

function chooseModel(id) {
  if (id === model && id === $("models").value) return;
  model = $("model").textContent = $("models").value = id;
  metrics = undefined;
  showSnippet();
}

function showSnippet() {
  $("snippet").textContent = snippet($("language").value, model, Boolean(access.key));
}

async function listModels() {
  const before = JSON.stringify(cards.map(({ id }) => id));
  cards = (await (await call("page/models")).json()).data;
  const ids = cards.map(({ id }) => id);
  if (JSON.stringify(ids) === before) return;
  $("models").replaceChildren(...ids.map((id) => new Option(id, id)));
  $("models").hidden = ids.length === 1;
  $("model").hidden = ids.length > 1;
  wantModel(wanted);
}

async function refresh() {
  let state = "live";
  try {
    await listModels();
    const text = await (await call("metrics")).text();
    // A LoRA adapter's metrics are those of its base model.
    const now = readMetrics(text, cards.find((card) => card.id === model)?.parent ?? model);
    $("figures").replaceChildren(...serverStats(now, metrics));
    metrics = now;
    if ($("notice").dataset.code === "unreachable") notify();
  } catch (error) {
    state = $("unlock").hidden ? "unreachable" : "needs a key";
    if (error.code === "unreachable" && !wasUnreachable) notify(error.message, {}, error.code);
  }
  wasUnreachable = state === "unreachable";
  $("state").textContent = state;
  $("state").classList.toggle("live", state === "live");
}

async function poll() {
  if (!document.hidden && $("unlock").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

// `onUnlocked` is called when the user has given a key, and `onChosen` when they have chosen a model.
export function watchServer(onUnlocked, onChosen) {
  access.onRefused = () => {
    if (access.key) $("key-note").textContent = "The server refused that key.";
    $("unlock").hidden = false;
    $("key").select();
    $("key").focus();
  };
  $("unlock").onsubmit = (event) => {
    event.preventDefault();
    useKey($("key").value.trim());
    $("unlock").hidden = true;
    $("message").focus();
    showSnippet();
    refresh();
    onUnlocked();
  };
  $("models").onchange = () => {
    wantModel($("models").value);
    onChosen();
    localStorage.setItem("llamasrv-model", model);
    refresh();
  };
  $("language").onchange = showSnippet;
  $("language").after(copyButton("Copy the example", () => $("snippet").textContent, { id: "copy" }));
  showSnippet();
  poll();
}
