const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const MIN_POINTS = 24;
const MANY_BACKENDS = 8;
const ROLES = { prefill: "Prefill", decode: "Decode", mixed: "Mixed" };
const PHASES = ["queue", "prefill", "decoder_wait", "streaming"];
const ENDINGS = ["ok", "failed", "broken"]; // of an attempt, when it has no cause of its own
const TONES = {
  serving: "good", draining: "warn", tainted: "warn", unready: "warn", waiting: "warn", down: "bad",
  slow: "warn", retried: "first", failed: "bad",
};
const NOTICES = {
  "no-redis": "Redis is unavailable. Requests go on, but these figures are one replica's.",
  "no-prefiller": "No prefiller is serving.",
  falling_asleep: "The fleet is falling asleep. New requests wait in the queue.",
  asleep: "The fleet is asleep. Requests wait in the queue.",
  recovering: "Redis is new or was silent, so drains wait until all replicas are back.",
};

const byId = (id) => document.getElementById(id);
const show = (id, ...children) => morph(byId(id), children.flat().filter(Boolean));
const pill = (word) => html("span", `pill ${TONES[word] ?? "dim"}`, word);
const nameOf = (backend) => backend.pod || backend.address;

// The last good reply of each route, and what has gone wrong since.
const feeds = { status: {}, activity: {} };

async function refresh(route) {
  const key = sessionStorage.getItem("key");
  const feed = feeds[route];
  try {
    const reply = await fetch(route, {
      headers: key ? { authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(TIMEOUT_MS),
      cache: "no-store",
    });
    if (reply.ok) Object.assign(feed, { data: await reply.json(), time: Date.now() / 1000 });
    feed.problem = reply.ok ? null : reply.status;
  } catch {
    feed.problem = "no answer";
  }
  render();
}

async function follow(route) {
  for (;;) {
    if (!document.hidden) await refresh(route).catch(console.error);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function render() {
  const { data: status, problem, time } = feeds.status;
  const main = document.querySelector("main");
  byId("login").hidden = problem !== 401;
  main.hidden = !status;
  main.classList.toggle("stale", Boolean(problem));
  const [verdict, tone] = problem ? ["not connected", "bad"] : verdictOf(status);
  document.title = `${verdict} · pd-proxy`;
  show("verdict", html("span", `pill ${tone}`, verdict));
  const notices = problem ? [trouble(problem)] : noticesOf(status);
  show("notices", notices.map((text) => text && html("p", "card notice warn", text)));
  if (!status) return;

  const activity = feeds.activity.problem ? null : feeds.activity.data;
  byId("updated").textContent = `Updated ${clock(time)}`;
  show("tiles", tiles(status, activity?.traffic ?? []));
  show("backends", backends(status.backends, byId("filter").value.trim().toLowerCase()));
  show("replicas", table(["Replica", "Process", "Requests"], status.replicas.map((each) => [
    each.id, each.description ?? html("span", "pill bad", "silent"), count(each.leases),
  ]), "None"));
  if (activity) renderActivity(activity, status);
  else for (const id of ["rate", "first-token", "requests", "events"]) show(id, html("span", "dim", "Not available"));
}

function verdictOf(status) {
  if (!status) return ["connecting", "dim"];
  const down = status.backends.filter((each) => each.state === "down").length;
  if (status.sleep !== "awake") return [status.sleep.replace("_", " "), "dim"];
  if (!status.backends.some((each) => each.state === "serving" && each.role !== "prefill")) return ["cannot serve", "bad"];
  if (status.status !== "ok") return [status.status, "warn"];
  return down ? [`${down} down`, "warn"] : ["ok", "good"];
}

function noticesOf(status) {
  if (!status) return [];
  const others = [status.sleep, status.recovering && "recovering"];
  return [
    ...status.degraded.map((reason) => NOTICES[reason] ?? reason),
    ...others.map((each) => NOTICES[each]),
    ...status.discovery_problems.map((problem) => `Pod discovery: ${problem}`),
  ];
}

function trouble(problem) {
  if (problem === 401) return sessionStorage.getItem("key") && "That key was refused.";
  if (problem === 403) {
    return "The fleet is shown only to direct callers on loopback. " +
      "Start the replicas with PD_PROXY_ADMIN_KEY and enter it here, or with PD_PROXY_STATUS_OPEN=true.";
  }
  return `Cannot read the status (${problem}). Trying again.`;
}

function tiles(status, traffic) {
  const tile = (title, value, note, tone = "") =>
    html("div", "card", html("span", "dim", title), html("b", tone, value), html("span", "dim", note));
  const last = traffic.at(-1);
  const serving = status.backends.filter((each) => each.state === "serving").length;
  const silent = status.replicas.filter((each) => each.description === null).length;
  const total = status.backends.length;
  return [
    tile("Requests per second", last ? rate(last.requests_per_second) : "–",
      last && `${rate(last.failures_per_second)} failed`, last?.failures_per_second ? "bad" : ""),
    tile("Median first token", duration(last?.first_token_p50 ?? null),
      `95% within ${duration(last?.first_token_p95 ?? null)}`),
    tile("In flight", count(status.request_num), "requests"),
    tile("Queue", count(status.queue.waiting), `of ${count(status.queue.size)} places`,
      status.queue.waiting ? "warn" : ""),
    tile("Backends serving", count(serving), `of ${total}`, serving < total ? "warn" : ""),
    tile("Replicas", count(status.replicas.length - silent), silent ? `and ${silent} silent` : "alive", silent ? "warn" : ""),
  ];
}

function backends(all, filter) {
  const matches = (each) =>
    [each.pod, each.address, each.group, each.state, each.role, ...each.models].join(" ").toLowerCase().includes(filter);
  const groups = Object.entries(ROLES).flatMap(([role, title]) => {
    const members = all.filter((each) => each.role === role);
    // Those that need a look come first. Load does not reorder, or no row would stay put.
    const shown = members.filter(matches).sort((a, b) =>
      (a.state === "serving") - (b.state === "serving") || nameOf(a).localeCompare(nameOf(b), "en", { numeric: true }));
    if (!shown.length) return [];
    // Prefill and decode load have different units, so each role has its own scale.
    const peak = Math.max(1, ...members.map((each) => each.load));
    const serving = members.filter((each) => each.state === "serving").length;
    const summary = ` ${serving} of ${members.length} serving · load in ${role === "prefill" ? "ms of work" : "tokens"}`;
    return html("div", all.length > MANY_BACKENDS ? "many" : "",
      html("h3", "", title, html("span", "dim", summary)),
      html("div", "rows", shown.map((each) => backendRow(each, peak, all.length <= MANY_BACKENDS))));
  });
  return groups.length ? groups : html("span", "dim", all.length ? "None matches" : "None yet. Add one with: pd-proxy add ROLE ADDR");
}

function backendRow(backend, peak, hasRoom) {
  const { engine } = backend;
  const details = [
    backend.pod && backend.address,
    backend.group && `group ${backend.group}`,
    backend.models.length && `model ${backend.models.slice(0, 3).join(", ")}`,
    engine && `engine: ${engine.running} running, ${engine.waiting ?? 0} waiting`,
    engine?.kv_usage != null && `KV ${Math.round(100 * engine.kv_usage)}%`,
    engine?.excess && `${engine.excess} not ours`,
  ].filter(Boolean).join(" · ");
  const note = [backend.reason, backend.pod_problem, progressOf(backend), hasRoom && details].filter(Boolean).join(" · ");
  return html("div", "backend",
    titled(`${nameOf(backend)}\n${details}`, html("span", "cut", html("bdi", "", nameOf(backend)))),
    pill(backend.state),
    bar([backend.role === "prefill" ? "second" : "first", backend.load / peak]),
    html("span", "number", count(backend.load)),
    html("span", "number dim", `${backend.inflight} req`),
    note && html("span", "note dim", note));
}

function progressOf(backend) {
  if (backend.state === "draining" || backend.state === "tainted") {
    return backend.inflight ? `waiting for ${backend.inflight} in flight` : "waiting for all replicas to report";
  }
  if (backend.state === "drained") {
    if (backend.confirmed) return "the engine confirms that it is idle";
    return `not confirmed: the engine ${backend.engine_requests ? `still has ${backend.engine_requests}` : "does not say"}`;
  }
  const problems = Object.values(backend.failing);
  return problems.length > 0 && `${problems[0]}, for ${problems.length} of the replicas`;
}

function renderActivity({ traffic: all, events, requests }, status) {
  // A young fleet's charts begin with its traffic.
  const began = all.findIndex((point) => point.requests_per_second);
  const traffic = all.slice(Math.max(0, Math.min(began, all.length - MIN_POINTS)));
  const names = new Map(status.backends.map((each) => [each.address, nameOf(each)]));
  const named = (address) => names.get(address) ?? address;
  const rates = traffic.map((point) => ({ ...point, failures_per_second: point.failures_per_second || null }));
  show("rate", chart(byId("rate"), rates, [["bad", "failures_per_second"], ["first", "requests_per_second"]], rate));
  show("first-token", chart(byId("first-token"), traffic, [["first", "first_token_p50"], ["second", "first_token_p95"]], duration));
  show("events", table(["Time", "Event", "Of", "Then"], events.map((each) => [
    clock(each.time), each.event, named(each.backend) ?? (each.replica ? `replica ${each.replica}` : "the fleet"),
    each.state ? pill(each.state) : "",
  ]), "None yet"));
  show("requests", table(["Ended", "Id", "Why", "Took", "Where the time went", "First tried", "Cause"], requests.map((each) => {
    const spent = PHASES.map((phase) => [phase, each[`${phase}_ms`] ?? 0]);
    const telling = each.attempts[0] ?? {}; // the first to go wrong, or the only one
    return [
      clock(each.time), each.id, each.why.map(pill), duration(each.total_ms / 1000),
      titled(spent.map(([phase, ms]) => `${phase}: ${duration(ms / 1000)}`).join("\n"),
        bar(...spent.map(([phase, ms]) => [phase, ms / (each.total_ms || 1)]))),
      [telling.prefill, telling.decode].filter(Boolean).map(named).join(" → "),
      [...new Set([telling.cause, each.cause])].filter((cause) => cause && !ENDINGS.includes(cause)).join("; "),
    ];
  }), "None lately"));
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // fetch refuses other characters in a header, and no key has them.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^ -~]/g, "?"));
  byId("key").value = "";
  Object.keys(feeds).forEach(refresh);
});
byId("filter").addEventListener("input", render);
addEventListener("resize", render);
Object.keys(feeds).forEach(follow);
