// Calls to the server. Paths are relative, so the console also works under a route prefix.

export const key = {
  get: () => sessionStorage.getItem("triptych-key"),
  set: (value) => sessionStorage.setItem("triptych-key", value),
};

// A file in a request's body. It is sent as a data URL, and shown in code by its name.
export class Attached {
  constructor(file, url) {
    Object.assign(this, { name: file.name, type: file.type, url });
  }

  static read(file) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(new Attached(file, reader.result));
      reader.onerror = () => reject(new Error(`${file.name} cannot be read: ${reader.error.message}`));
      reader.readAsDataURL(file);
    });
  }

  toJSON() {
    return this.url;
  }
}

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the server reads the key's as UTF-8.
  if (key.get()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.get()))}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server does not answer. Is it still running?");
  });
  if (response.status === 401) dispatchEvent(new Event("keyneeded"));
  // While models load, /health is a 503 with its usual body.
  if (response.ok || path === "health") return response;
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error?.message ?? `The server answered ${response.status}.`, { cause: response.status });
}

export async function call(path, body, signal) {
  return (await send(path, body, signal)).json();
}

// The server-sent events of a streamed reply.
export async function* events(path, body, signal) {
  const reader = (await send(path, { ...body, stream: true }, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
