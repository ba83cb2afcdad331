// Puts a name's entry in the API reference first among the results. Zensical's search matches the beginnings of words,
// so by itself it cannot tell `Client.call_tool` from `ClientGroup.call_tool`.

// From disk the index is built on the page's own thread, so that waits until somebody wants to search.
const searchOpened = new Promise((resolve) =>
  addEventListener("focusin", (event) => event.composedPath()[0].role === "combobox" && resolve()),
);

window.Worker = class extends Worker {
  static INDEX = 0; // the types of Zensical's messages
  static QUERY = 2;
  static RESULTS = 3;

  #anchors = [];
  #queries = []; // the worker answers them in order

  constructor(url) {
    super(url);
    this.addEventListener("message", ({ data: { type, data } }) => {
      if (type === Worker.RESULTS) this.#promote(data, this.#queries.shift());
    });
  }

  postMessage(message) {
    const { type, data } = message;
    if (type === Worker.INDEX) this.#anchors = data.items.map(({ location }) => location.split("#")[1] ?? "");
    if (type === Worker.QUERY) this.#queries.push(data.input);
    searchOpened.then(() => super.postMessage(message));
  }

  // An entry's anchor is its full name, such as `duplex_mcp.Context.elicit`.
  #find(query) {
    const name = query
      .trim()
      .replace(/^@|\(\)$/g, "")
      .replace(/^ctx\.(?=\w+$)/, "Context.")
      .replace(/^ctx\./, ""); // as in `ctx.store.set`
    if (/^[a-z]*$/.test(name)) return -1; // a plain word is more likely a topic than a name
    const find = (wanted) =>
      this.#anchors.findIndex((anchor) => anchor.startsWith("duplex_mcp") && `.${anchor}`.endsWith(`.${wanted}`));
    const id = find(name);
    return id >= 0 ? id : find(name[0].toUpperCase() + name.slice(1)); // `server.tool` is `Server.tool`
  }

  #promote(results, query) {
    const id = this.#find(query);
    if (id < 0) return;
    const entry = results.items.find((item) => item.id === id) ?? { id, matches: [] };
    results.items = results.items.filter((item) => item !== entry);
    if (!results.pagination.prev) results.items.unshift(entry);
  }
};
