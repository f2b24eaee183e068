import { call } from "./api.js";
import { showCode } from "./code.js";
import { el, say } from "./dom.js";

const POLL_MS = 2000;
const percent = (share) => `${Math.round(100 * share)}%`;

function card([name, stage]) {
  const facts = {
    Replicas: stage.min_replicas < stage.max_replicas ? `${stage.replicas} (${stage.min_replicas} to ${stage.max_replicas})` : String(stage.replicas),
    Queued: "queued_ms" in stage && `${stage.queued}, for ${(stage.queued_ms / 1000).toFixed(1)} s`,
    Running: "running" in stage && String(stage.running),
    "Cache hits": "cache_lookups" in stage && percent(stage.cache_hit_rate),
    "KV cache in use": stage.kv_pages && percent(stage.kv_pages_held / stage.kv_pages),
    "GPUs a replica": stage.gpus && `${stage.gpus}${stage.pool ? ` of ${stage.pool}` : ""}`,
    "Runs on": [stage.engine, stage.device, stage.dtype].filter(Boolean).join(", "),
  };
  const rows = Object.entries(facts).flatMap(([term, value]) => (value ? [el("dt", {}, term), el("dd", {}, value)] : []));
  return el("div", { className: `card ${stage.replicas ? "" : "asleep"}` }, el("h3", {}, name), el("dl", {}, ...rows));
}

function groups(stages, health) {
  const cards = (belongs) => el("div", { className: "cards" }, ...Object.entries(stages).filter(([, stage]) => belongs(stage)).map(card));
  const models = [null, ...Object.keys(health.models)].flatMap((model) => [
    el("h2", {}, model ? `${model}: ${health.models[model]}` : "Shared by all models"),
    el("p", { className: "status failed" }, model && health.failures[model]),
    cards((stage) => stage.model === model && !stage.pipeline),
  ]);
  return health.pipelines ? [...models, el("h2", {}, "Pipelines"), cards((stage) => stage.pipeline)] : models;
}

function table(batches) {
  if (!batches.length) return el("p", { className: "note" }, "None yet. They are made with /v1/batches.");
  const row = (tag, cells) => el("tr", {}, ...cells.map((cell) => el(tag, {}, cell)));
  const rows = batches.map(({ id, endpoint, status, request_counts: n }) => row("td", [id, endpoint, status, `${n.completed} of ${n.total}`, n.failed]));
  return el("table", {}, row("th", ["Batch", "Route", "Status", "Done", "Failed"]), ...rows);
}

// Only what has changed is replaced, so that text can be selected.
function update(place, nodes) {
  nodes.forEach((node, n) => (place.children[n] ? node.isEqualNode(place.children[n]) || place.children[n].replaceWith(node) : place.append(node)));
  while (place.children.length > nodes.length) place.lastChild.remove();
}

export function startGraph(panel) {
  let looking = false;
  async function look() {
    if (panel.hidden || document.hidden || looking) return;
    looking = true;
    try {
      const [graph, health, batches] = await Promise.all(["v1/graph", "health", "v1/batches"].map((path) => call(path)));
      update(panel.querySelector(".stages"), groups(graph.stages, health));
      update(panel.querySelector(".batches"), [table(batches.data)]);
      if (!panel.querySelector(".code").children.length) showCode(panel, "v1/graph", null, 'print(reply["stages"])');
      say(panel, "");
    } catch (error) {
      say(panel, error.message, true);
    }
    looking = false;
  }
  setInterval(look, POLL_MS);
  addEventListener("hashchange", look);
  look();
}
