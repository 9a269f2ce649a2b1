-- A pool is a sorted set of the backends that may take a request. The policy decides the score,
-- and the lowest is the best. A backend at its cap stays in its pools, scored FULL.
--include lib/config

local FULL = 1e15

local function pool_key(role, model, group)
  return key('pool', role .. (group and cjson.encode(group) or '') .. (model and ':' .. model or ''))
end

local function pools_of(backend, group, pools)
  pools = pools or {}
  if backend.state == 'serving' then
    pools[#pools + 1] = pool_key(backend.role, nil, group)
    for _, model in ipairs(cjson.decode(backend.models)) do
      pools[#pools + 1] = pool_key(backend.role, model, group)
    end
  end
  return pools
end

local function every_pool_of(backend)
  local pools = pools_of(backend)
  local is_paired = rules.pair_by_group and backend.role ~= 'mixed'
  return is_paired and pools_of(backend, backend.group, pools) or pools
end

-- A prefiller that only holds a request's KV has room for another.
local function requests_on(backend)
  return backend.inflight - backend.holding
end

local function score_of(backend, load)
  if requests_on(backend) >= (cap_of(backend.role) or math.huge) then
    return FULL
  elseif rules.policy == 'round-robin' then
    return 0 -- ties take turns
  elseif rules.policy == 'least-requests' then
    return (requests_on(backend) + backend.excess) / backend.weight
  end
  return (load + backend.excess * backend.usual_load) / backend.weight
end

local function score_in_pools(backend, load)
  local score = score_of(backend, load)
  score = score % 1 == 0 and whole(score) or score
  for _, pool in ipairs(backend.pools or every_pool_of(backend)) do
    redis.call('ZADD', pool, score, backend.address)
  end
end

local function leave_pools(backend)
  for _, pool in ipairs(every_pool_of(backend)) do
    redis.call('ZREM', pool, backend.address)
  end
end
