-- Filter: whether a request may go on at all, and whether a backend may take it.
--include lib/scheduling/load
--include lib/scheduling/timing
--export is_let_in, is_in, fits

-- While the fleet falls asleep in the mode `wait`, requests that have begun may finish.
local function is_let_in(is_resumed, gate_state, gate_mode)
  local lets_finish = gate_state == 'falling_asleep' and gate_mode == 'wait'
  return gate_state == 'awake' or (lets_finish and is_resumed) or false
end

local function is_in(pool, backend)
  return backend.state == 'serving' and backend.role == pool.role
    and (not pool.model or backend.models[pool.model])
    and (not pool.group or backend.group == pool.group)
end

-- The load that a backend can take: what its KV memory holds, and less if its tokens would come
-- too slowly. A target that hardly any load could meet must not leave it idle.
local function load_limit(timing, backend)
  local limit = backend.kv_limit
  if timing.pace_load and backend.role == 'decode' then
    local at_pace = (timing.pace_load + timing.step_load) / backend.decode_slowness - timing.step_load
    return math.max(limit / 3, math.min(limit, at_pace))
  end
  return limit
end

-- A request counts as half of the memory at most, since others wait while room is made for it.
local function has_memory(request, backend)
  if backend.role == 'prefill' or backend.kv_limit == 0 or backend.requests == 0 then
    return true
  end
  local limit = load_limit(request.timing, backend)
  return backend.load + math.min(request.load.decode, limit / 2) <= limit
end

-- A prefill stops a mixed backend's streams. They have time to spare once they have run a while.
local function spares_streams(request, backend)
  local timing = request.timing
  if not timing.grace or backend.requests == 0 or (slack_of(request) or 0) < timing.scale / 4 then
    return true
  end
  return work_on(request, backend) <= timing.grace + 2 * math.max(0, request.now - backend.busy_until)
end

-- Nothing can reorder what waits inside an engine, so it gets one long prompt, or enough short
-- ones to keep it busy. A long one would hold up short ones even if it came after them.
local function has_short_backlog(request, backend)
  local backlog, slack = backlog_of(backend, request.now), slack_of(request)
  local for_cache = affinity_weight(backend) * time_saved_on(request, backend)
  if slack and slack > 0 then
    for_cache = math.min(for_cache, slack)
  end
  local own = backend.role == 'prefill' and work_on(request, backend) or 0
  return backlog <= for_cache or backlog + own <= request.timing.lead
end

-- Whether a backend has room for this request now. If none has, the request waits: for a slot if
-- all are full, and otherwise it is held.
local function fits(request, backend, config)
  if is_full(backend, config) then
    return false
  elseif not request.may_hold then
    return true
  end
  return has_memory(request, backend)
    and (not is_timed(request, backend) or (has_short_backlog(request, backend) and spares_streams(request, backend)))
end
