-- A pool is a sorted set of the backends that may take a request, scored by load / weight.
--include call

local function pool_key(role, model)
  return key('pool', model and role .. ':' .. model or role)
end

local function pools_of(role, state, models)
  if state ~= 'serving' then
    return {}
  end
  local pools = { pool_key(role) }
  for _, model in ipairs(cjson.decode(models)) do
    pools[#pools + 1] = pool_key(role, model)
  end
  return pools
end

local function score_in_pools(address, role, state, models, score)
  for _, pool in ipairs(pools_of(role, state, models)) do
    redis.call('ZADD', pool, score, address)
  end
end
