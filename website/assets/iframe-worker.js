// Search runs in a worker, and a page that was opened from disk may not start one. This runs the worker's script in a
// hidden frame instead. Zensical would load such a script from another host, unless it finds one of this name.

if (location.protocol === "file:") {
  window.Worker = class extends EventTarget {
    #frame = Object.assign(document.createElement("iframe"), { hidden: true });
    #loaded = new Promise((resolve) => (this.#frame.onload = resolve));

    constructor(url) {
      super();
      this.addEventListener("message", (event) => queueMicrotask(() => this.onmessage?.(event)));
      this.#frame.srcdoc = `<script src="${new URL(url, location.href)}"></script>`;
      document.body.append(this.#frame);
    }

    async postMessage(message) {
      const data = structuredClone(message);
      await this.#loaded;
      const worker = this.#frame.contentWindow;
      worker.postMessage = (reply) => this.dispatchEvent(new MessageEvent("message", { data: structuredClone(reply) }));
      worker.onmessage({ data });
    }

    terminate() {
      this.#frame.remove();
    }
  };
}
