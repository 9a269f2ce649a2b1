-- Each pool is a sorted set of its backends by their pool_score. A full one stays in it.
--
-- A backend is in a pool for each of its adapters too, and there may be hundreds. Their members are
-- always right, but their scores lag: they are copied from the role's pool when a request needs
-- them, and by refresh_pools.lua. Replicas of the first release need them right at all times.
--include lib/config
--include lib/scheduling/load

local function pool_key(role, model, group)
  return key('pool', role .. (group and cjson.encode(group) or '') .. (model and ':' .. model or ''))
end

-- The pools that a serving backend would be in under this role, and with `group` if it is given.
local function pool_keys(role, models, group, keys)
  local start = pool_key(role, nil, group)
  keys[#keys + 1] = start
  for _, model in ipairs(models) do
    keys[#keys + 1] = start .. ':' .. model
  end
  return keys
end

-- These take a backend's stats.
local function pool_keys_as(role, backend, with_adapters)
  if backend.state ~= 'serving' then
    return {}
  end
  local models = with_adapters and backend.has_adapters and cjson.decode(backend.listing) or { backend.base }
  local keys = pool_keys(role, models, nil, {})
  local is_paired = config.pair_by_group and role ~= 'mixed'
  return is_paired and pool_keys(role, models, backend.group, keys) or keys
end

local function score_text(its_score)
  return its_score % 1 == 0 and whole(its_score) or its_score
end

local function score_in_pools(backend, with_adapters)
  local its_score = score_text(pool_score(backend, config))
  with_adapters = with_adapters or not adapters_lag
  backend.live_pools = backend.live_pools or pool_keys_as(backend.role, backend)
  for _, pool in ipairs(with_adapters and pool_keys_as(backend.role, backend, true) or backend.live_pools) do
    redis.call('ZADD', pool, its_score, backend.address)
  end
  if backend.has_adapters and not (with_adapters or has_stale_pools) then
    has_stale_pools = redis.call('HSET', key('meta'), 'stale_pools', '1')
  end
end

local function leave_pools(backend)
  for _, pool in ipairs(pool_keys_as(backend.role, backend, true)) do
    redis.call('ZREM', pool, backend.address)
  end
end

-- Keeps those of its members, or of the key `members`, that are in the role's pool. With none it is gone.
local function refresh_pool(pool, members)
  local own = pool_key(pool.role, pool.model, pool.group)
  redis.call('ZINTERSTORE', own, '2', members or own, pool_key(pool.role, nil, pool.group), 'WEIGHTS', '0', '1')
  return own
end

-- A key that has an adapter's pool with the scores as they are now. Most adapters are on all
-- backends of a role, and then that is the role's pool.
local function current_pool_key(pool)
  local all = pool_key(pool.role, nil, pool.group)
  local count = redis.call('ZCARD', pool_key(pool.role, pool.model, pool.group))
  return count > 0 and (count == redis.call('ZCARD', all) and all or refresh_pool(pool))
    or pool_key(pool.role, pool.model, pool.group)
end
