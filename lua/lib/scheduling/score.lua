-- Score: what it costs to put a request on a backend. The lowest score wins.
-- docs/scheduling.md has a worked example.
--include lib/scheduling/filter

-- What a pool's sorted set says of a backend that is full. It sorts after every other score.
local FULL = 1e15

-- The load that is worth waiting behind: on a prefiller, for each unit of load that its cache
-- saves; on a mixed backend, whose load is in tokens, for each token saved.
local PREFILLER_AFFINITY_WEIGHT, MIXED_AFFINITY_WEIGHT = 12, 4

local function load_score(backend, config)
  if config.policy == 'round-robin' then
    return 0
  elseif config.policy == 'least-requests' then
    return (backend.requests + backend.excess) / backend.weight
  end
  return (backend.load + backend.excess * backend.usual_load) / backend.weight
end

-- By which the pools are sorted. Only a backend that holds a request's prefix can score lower.
local function pool_score(backend, config)
  return is_full(backend, config) and FULL or load_score(backend, config)
end

-- With few requests a light backend is idle most of the time, and would win far more than its
-- share. So the request's own load counts against it, unless the request has drawn it.
local function weight_penalty(request, backend, config)
  local leg = backend.role == 'prefill' and 'prefill' or 'decode'
  local heaviest = request.heaviest[leg]
  if not heaviest or heaviest <= backend.weight or request.drawn[leg] == backend.address then
    return 0
  end
  local counts_requests = config.policy == 'round-robin' or config.policy == 'least-requests'
  return (counts_requests and 1 or request.load[leg]) * (1 / backend.weight - 1 / heaviest)
end

-- What the backend's cache is worth to this request, beyond what every backend has.
local function cache_worth(request, backend, config)
  local share = request.prefix and request.prefix.shares[backend.address]
  if not share then
    return 0
  end
  local saved_tokens = request.tokens * (share - request.prefix.common_share)
  local per_token = backend.role == 'prefill' and PREFILLER_AFFINITY_WEIGHT * config.token_cost
    or MIXED_AFFINITY_WEIGHT
  return saved_tokens * per_token / backend.weight
end

local function score(request, backend, config)
  local spill_pressure = request.prefix and request.prefix.spill_pressure or 0
  return load_score(backend, config)
    + weight_penalty(request, backend, config)
    - cache_worth(request, backend, config) * (1 - spill_pressure)
end
