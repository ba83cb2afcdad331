// The official TypeScript client calls examples/deploy.py, and prints what happened as JSON.
// node deploy.mjs legacy|auto URL | COMMAND...
import { Client, LOG_LEVEL_META_KEY, SSEClientTransport, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [mode, target, ...args] = process.argv.slice(2);
const HTTPTransport = target.endsWith("/sse") ? SSEClientTransport : StreamableHTTPClientTransport;
const transport = target.startsWith("http")
  ? new HTTPTransport(new URL(target))
  : new StdioClientTransport({ command: target, args });

const client = new Client(
  { name: "typescript", version: "1" },
  { capabilities: { elicitation: {}, sampling: {}, roots: {} }, versionNegotiation: { mode } },
);
const logs = [];
const progress = [];
client.setNotificationHandler("notifications/message", ({ params }) => logs.push(params.data));
client.setRequestHandler("roots/list", () => ({ roots: [{ uri: "file:///work" }] }));
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { environment: "dev", confirm: true } }));
client.setRequestHandler("sampling/createMessage", () => ({
  role: "assistant",
  model: "test",
  content: { type: "text", text: "Shipped!" },
}));

await client.connect(transport);
await client.listTools();
const result = await client.callTool(
  { name: "deploy", arguments: { service: "api" }, _meta: mode === "auto" ? { [LOG_LEVEL_META_KEY]: "info" } : {} },
  { onprogress: ({ message }) => progress.push(message) },
);
console.log(JSON.stringify({ revision: client.getNegotiatedProtocolVersion(), text: result.content[0].text, logs, progress }));
await client.close();
