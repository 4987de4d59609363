// Runs one client program against the server, and fails if it tries to reach anything else.
// Node's fetch ignores HTTP_PROXY, so a proxy would not notice.
//
// Usage: run.mjs PROGRAM URL

import { Socket } from "node:net";
import { pathToFileURL } from "node:url";

const server = new URL(process.argv[3]);
const connect = Socket.prototype.connect;

Socket.prototype.connect = function (...given) {
  const { host, port, path } = given.flat()[0];
  if (path || host !== server.hostname || String(port) !== server.port) {
    // Libraries swallow the errors of their telemetry.
    console.error(`A client tried to reach ${path ?? `${host}:${port}`}.`);
    process.exit(1);
  }
  return connect.apply(this, given);
};

await import(pathToFileURL(process.argv[2]));
