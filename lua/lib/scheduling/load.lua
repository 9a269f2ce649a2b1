-- What a backend's own load says, whatever the request: whether it is full, and its place in a pool.
--include lib/scheduling/request

-- What a pool's sorted set says of a backend that is full. It sorts after every other score.
local FULL = 1e15

local function cap_of(role, config)
  if role == 'prefill' then
    return config.max_prefill_inflight
  end
  return config.max_inflight
end

-- A full backend has room for no request, so whoever waits for it need not be looked at.
local function is_full(backend, config)
  local cap = cap_of(backend.role, config)
  return cap and (backend.engine or backend).requests >= cap
end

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
  if is_full(backend, config) then
    return FULL
  elseif not backend.ranks then
    return load_score(backend, config)
  end
  local lowest = FULL
  for _, rank in ipairs(backend.ranks) do
    lowest = math.min(lowest, load_score(rank, config))
  end
  return lowest
end
