-- The files of this folder are the rules of scheduling: place.lua picks a backend for each leg,
-- by filter.lua and score.lua. They call no Redis and keep no state, so a replica that has lost
-- Redis runs them too; see lua/local/rules.lua. They speak of:
--
--   request  what read_request makes of a SchedulingRequest
--   config   the FleetConfig
--   backend  {address, name: the same unless it is a rank (see ranks.lua),
--             url, role, state, group, weight, models: a set,
--             load, requests: those that count against its cap,
--             excess: requests that are not ours, usual_load: what each of them counts,
--             and for the `latency` policy the other stats of fleet/stats.lua}
--   pool     {role, model, group}: the serving backends of that role, model and group

local NONE = {}

-- A list that can also be asked for its members.
local function as_set(list)
  local set = {}
  for i, item in ipairs(list) do
    set[i], set[item] = item, true
  end
  return set
end

-- `json` has the names under which requests wait in Redis, and lacks what has its default.
-- Without `now`, in microseconds, the request is placed as under `cache-aware`.
local function read_request(json, config, now)
  local timing = now and config.latency and json.timing or nil
  return {
    timing = timing, may_hold = timing and json.may_hold, is_late = json.is_late,
    now = now, arrived = tonumber(json.arrived) or now,

    plan = json.plan, model = json.model, is_adapter = json.is_adapter,
    group = json.group, may_skip_prefill = json.alone,
    tokens = json.tokens or 0, load = { prefill = json.prefill_load, decode = json.decode_load },
    priority = json.priority or 0, is_resumed = json.is_resumed, tenant = json.tenant,

    pinned = json.pinned or NONE, wanted = json.wanted or NONE,
    rank = json.rank, wanted_ranks = json.wanted_ranks or NONE,
    excluded = json.excluded and as_set(json.excluded) or NONE,
    failed = json.failed and as_set(json.failed) or NONE,
    avoided = json.avoided and as_set(json.avoided) or NONE,
    avoided_ranks = json.avoided_ranks and as_set(json.avoided_ranks) or NONE,
    unpaired = json.unpaired or NONE,
    heaviest = json.heaviest or NONE, drawn = json.drawn or NONE,

    session = json.session, follows = json.follows, reply = json.reply,
    prefix_hashes = config.policy == 'cache-aware' and json.marks or nil,
    prefix_lengths = json.lengths, length = json.length,
    prefix = nil, -- who holds the start of the prompt; see affinity/prefixes.lua
  }
end
