// A host for MCP Apps, to be bundled for a browser: the official client and the official bridge.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import {
  AppBridge,
  PostMessageTransport,
  RESOURCE_MIME_TYPE,
  getToolUiResourceUri,
} from "@modelcontextprotocol/ext-apps/app-bridge";

window.showTool = async (name, hostContext = {}) => {
  const info = { name: "host", version: "1.0.0" };
  const extensions = { "io.modelcontextprotocol/ui": { mimeTypes: [RESOURCE_MIME_TYPE] } };
  const client = new Client(info, { capabilities: { extensions } });
  await client.connect(new StreamableHTTPClientTransport(new URL("/mcp", location.href)));
  const { tools } = await client.listTools();
  const { contents } = await client.readResource({ uri: getToolUiResourceUri(tools.find((each) => each.name === name)) });
  if (contents[0].mimeType !== RESOURCE_MIME_TYPE) throw new Error(`Not a page: ${contents[0].mimeType}`);

  const frame = document.body.appendChild(document.createElement("iframe"));
  frame.sandbox = "allow-scripts";
  const bridge = (window.bridge = new AppBridge(client, info, { serverTools: {} }, { hostContext }));
  bridge.onsizechange = ({ height }) => (frame.height = height);
  const initialized = new Promise((resolve) => (bridge.oninitialized = resolve));
  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  frame.csp = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'";
  frame.srcdoc = contents[0].text;
  await initialized;
  await bridge.sendToolInput({ arguments: {} });
  await bridge.sendToolResult(await client.callTool({ name, arguments: {} }));
};
