// Calls the server. URLs are relative, so the page also works under a proxy's prefix.

const UNREACHABLE = "The server cannot be reached. Check that llamasrv is still running. Your chats are safe here.";
const CUT_OFF = "The connection to the server was lost before the reply was complete.";

export const access = { key: sessionStorage.getItem("llamasrv-key") ?? "", onRefused: () => {} };

const failure = (message, code, isRefusal = false) => Object.assign(new Error(message), { code, isRefusal });

export function useKey(key) {
  sessionStorage.setItem("llamasrv-key", (access.key = key));
}

// GETs `path`, or POSTs `body` to it. An error has a message for the user, a `code`, and `isRefusal` if the request was at fault.
export async function call(path, body, signal) {
  const key = access.key;
  // Send the key's UTF-8 bytes, which is what the server compares.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bytes}` }) };
  const options = { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const response = await fetch(path, options).catch(() => Promise.reject(failure(UNREACHABLE, "unreachable")));
  if (response.status === 401 && key === access.key) access.onRefused();
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  // An error in another form is a proxy's.
  throw error?.message ? failure(error.message, error.code, response.status < 500) : failure(UNREACHABLE, "unreachable");
}

// Yields the chunks of a streamed chat completion.
export async function* chatChunks(body, signal) {
  const response = await call("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
  throw failure(CUT_OFF, "unreachable");
}

// Returns the tokens of a text, or 0 if the server cannot count them now.
export function countTokens(model, input) {
  return call("extras/tokenize/count", { model, input }).then(async (response) => (await response.json()).count).catch(() => 0);
}

// Returns Markdown as sanitized HTML, or null if the server cannot render it now.
export function renderMarkdown(text) {
  return call("page/markdown", { text }).then(async (response) => (await response.json()).html).catch(() => null);
}
