-- Filter: whether a request may go on at all, and whether a backend may take it.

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

local function cap_of(role, config)
  if role == 'prefill' then
    return config.max_prefill_inflight
  end
  return config.max_inflight
end

-- A full backend has room for no request, so whoever waits for it need not be looked at.
local function is_full(backend, config)
  return backend.requests >= (cap_of(backend.role, config) or math.huge)
end

-- Whether a backend has room for this request now. If none has, the request waits.
local function fits(request, backend, config)
  return not is_full(backend, config)
end
