// A request as a curl command and as a Python program, which run as they are beside its files.

import { Attached, key } from "./api.js";
import { el } from "./dom.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// `words` spells the leaves, and the keys as strings.
function spelt(value, words) {
  if (value instanceof Attached) return words.file(value.name);
  if (typeof value === "string") return words.string(JSON.stringify(value));
  if (typeof value === "boolean") return words.boolean(value);
  if (Array.isArray(value)) return `[${value.map((item) => spelt(item, words)).join(", ")}]`;
  if (typeof value !== "object") return String(value);
  const entries = Object.entries(value).filter(([, item]) => item !== undefined);
  return `{${entries.map(([name, item]) => `"${name}": ${spelt(item, words)}`).join(", ")}}`;
}

function curl(url, body) {
  const command = `curl ${quoted(url)}${key.get() ? ' -H "Authorization: Bearer $TRIPTYCH_API_KEY"' : ""}`;
  if (!body) return command;
  // A file may be too large for an argument, so the body is a here-document. No line of it can be its end.
  const text = spelt(body, {
    file: (name) => `"data:;base64,$(base64 < ${quoted(name.replaceAll("\n", "?"))} | tr -d '\\n')"`,
    string: (json) => json.replace(/[\\$`]/g, "\\$&"),
    boolean: String,
  });
  return `${command} -H 'Content-Type: application/json' -d @- <<END\n${text}\nEND`;
}

function python(url, body, ending) {
  let hasFiles = false;
  const file = (name) => {
    hasFiles = true;
    return `data_url(${JSON.stringify(name)})`;
  };
  const text = body && spelt(body, { file, string: String, boolean: (value) => (value ? "True" : "False") });
  const options = `${key.get() ? "headers=headers, " : ""}${body ? "json=body, " : ""}timeout=None`;
  return [
    "import base64, os, pathlib, httpx\n",
    hasFiles && 'def data_url(name):\n    return "data:;base64," + base64.b64encode(pathlib.Path(name).read_bytes()).decode()\n',
    key.get() && 'headers = {"Authorization": "Bearer " + os.environ["TRIPTYCH_API_KEY"]}',
    body && `body = ${text}`,
    `reply = httpx.${body ? "post" : "get"}(${JSON.stringify(url)}, ${options}).json()`,
    'if "error" in reply:\n    raise SystemExit(reply["error"]["message"])',
    ending,
  ].filter(Boolean).join("\n");
}

// `ending` is Python that uses `reply`.
export function showCode(panel, path, body, ending) {
  const url = new URL(path, location.href).href;
  const place = panel.querySelector(".code");
  const open = [...place.children].map((details) => details.open);
  const forms = Object.entries({ curl: curl(url, body), Python: python(url, body, ending) });
  place.replaceChildren(
    ...forms.map(([name, text], n) => el("details", { open: open[n] }, el("summary", {}, `As ${name}`), el("pre", { tabIndex: 0 }, text))),
  );
}
