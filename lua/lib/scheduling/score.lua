-- Score: what it costs to put a request on a backend. The lowest score wins.
-- docs/scheduling.md has a worked example.
--include lib/scheduling/filter
--export cache_worth, score

-- The load that is worth waiting behind: on a prefiller, for each unit of load that its cache
-- saves; on a mixed backend, whose load is in tokens, for each token saved.
local PREFILLER_AFFINITY_WEIGHT, MIXED_AFFINITY_WEIGHT = 12, 4

-- With few requests a light backend is idle most of the time, and would win far more than its
-- share. So the request's own load counts against it, unless the request has drawn it.
local function weight_penalty(request, backend, config)
  local leg = leg_of(backend)
  local heaviest = request.heaviest[leg]
  if not heaviest or heaviest <= backend.weight or request.drawn[leg] == backend.address then
    return 0
  end
  local counts_requests = config.policy == 'round-robin' or config.policy == 'least-requests'
  return (counts_requests and 1 or request.load[leg]) * (1 / backend.weight - 1 / heaviest)
end

-- What the backend's cache is worth to this request, beyond what every backend has.
local function cache_worth(request, backend, config)
  local share = request.prefix and request.prefix.shares[backend.name]
  if not share then
    return 0
  end
  local saved_tokens = request.tokens * (share - request.prefix.common_share)
  local per_token = backend.role == 'prefill' and PREFILLER_AFFINITY_WEIGHT * config.token_cost
    or MIXED_AFFINITY_WEIGHT
  return saved_tokens * per_token / (request.heaviest[leg_of(backend)] or backend.weight)
end

-- The time that is lost here, against an idle backend of the usual speed with nothing cached.
local function time_score(request, backend)
  local timing, work = request.timing, work_on(request, backend)
  local lost = backlog_of(backend, request.now) + backend.excess * work
    + work * (1 - 1 / backend.slowness) - affinity_weight(backend) * time_saved_on(request, backend)
  if backend.role == 'prefill' then
    return lost
  end
  -- Its streams wait for this prefill, and this answer waits for their tokens.
  local fill = backend.kv_limit > 0 and backend.load / backend.kv_limit or 0
  -- Prompts of like size stay together, so that a few engines take the pauses of the longest.
  local unlikeness = math.abs(math.log((work + timing.scale / 3) / (longest_of(backend, request) + timing.scale / 3)))
  return lost + work * backend.requests / 20 + timing.scale * (2 * fill + unlikeness / 2)
end

-- A slow decoder counts as one of the usual speed with the load that would make it as slow.
local function speed_penalty(request, backend, config)
  local step_load = request.timing and not request.heaviest.decode and request.timing.step_load
  if not step_load or backend.role ~= 'decode' then
    return 0
  end
  return (load_score(backend, config) + math.min(step_load, backend.capacity / 2)) * (backend.decode_slowness - 1)
end

local function score(request, backend, config)
  if is_timed(request, backend) then
    return time_score(request, backend)
  end
  local spill_pressure = request.prefix and request.prefix.spill_pressure or 0
  return load_score(backend, config)
    + weight_penalty(request, backend, config)
    + speed_penalty(request, backend, config)
    - cache_worth(request, backend, config) * (1 - spill_pressure)
end
